// Reads what writer.py puts in the page.

/** @import { Camera } from "./camera.js" */
/** @import { SogMeta } from "./sog.js" */
/** @import { Vector } from "./vector.js" */

/**
 * @typedef {object} Settings
 * @property {Camera} home The scene's own camera.
 * @property {number} aspect The width over the height of the scene's image.
 * @property {number} near
 * @property {number | null} far
 * @property {Vector} background
 * @property {number} scale A point x is stored as `scale * (x - home.lookAt)`.
 * @property {boolean} antialiased
 * @property {number} blur The variance of the low-pass filter, in square pixels.
 * @property {SogMeta} sog
 */

/** @param {string} part */
function damaged(part) {
  return new Error(`This file is damaged or incomplete: its ${part} cannot be read.`);
}

/** @param {string} id */
export function element(id) {
  const found = document.getElementById(id);
  if (!found) throw damaged(id);
  return found;
}

/** @param {string} name */
export function embeddedText(name) {
  return element(name).textContent;
}

/**
 * The settings come last in the file, so this fails if it was cut short anywhere.
 * @returns {Settings}
 */
export function embeddedSettings() {
  try {
    return JSON.parse(embeddedText("settings"));
  } catch {
    throw damaged("settings");
  }
}

/**
 * Loads a WebP as an element, from which WebGL gets the bytes that were stored. A 2D canvas would premultiply
 * them, and so does WebKit's `createImageBitmap`, even with `premultiplyAlpha: "none"`.
 * @param {string} name
 * @returns {Promise<HTMLImageElement>}
 */
export function embeddedImage(name) {
  return new Promise((resolve, reject) => {
    const image = new Image();
    image.onload = () => resolve(image);
    image.onerror = () => reject(damaged(name));
    image.src = `data:image/webp;base64,${embeddedText(name)}`;
  });
}

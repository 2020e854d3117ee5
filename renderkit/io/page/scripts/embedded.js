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

/** @returns {Settings} */
export function embeddedSettings() {
  return JSON.parse(embeddedText("settings"));
}

/**
 * Decodes a WebP to exactly the bytes that were stored. A 2D canvas would premultiply them.
 * @param {string} name
 */
export async function embeddedImage(name) {
  try {
    const binary = atob(embeddedText(name));
    const bytes = new Uint8Array(binary.length);
    for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
    const blob = new Blob([bytes], { type: "image/webp" });
    return await createImageBitmap(blob, { premultiplyAlpha: "none", colorSpaceConversion: "none" });
  } catch {
    throw damaged(name);
  }
}

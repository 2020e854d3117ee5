// Starts the page, and connects the window's events to the render loop.

import { Controls } from "./controls.js";
import { element, embeddedSettings } from "./embedded.js";
import { formatLink, parseLink } from "./link.js";
import { RenderLoop } from "./loop.js";

/** @import { Camera } from "./camera.js" */

const NO_WEBGL2 =
  "This page needs WebGL2, which this browser lacks or has turned off. " +
  "Turn on its graphics acceleration, or try another browser.";

/** @param {string} text Empty hides the message. */
function showStatus(text) {
  element("status").textContent = text;
}

/**
 * Calls back when `devicePixelRatio` changes, as on another monitor. That fires no resize event.
 * @param {() => void} callback
 */
function watchPixelRatio(callback) {
  const changed = () => {
    callback();
    watchPixelRatio(callback);
  };
  matchMedia(`(resolution: ${devicePixelRatio}dppx)`).addEventListener("change", changed, { once: true });
}

/**
 * Puts the camera in the address bar, without adding to the history.
 * @param {Camera} camera
 * @param {Camera} home
 */
function showLink(camera, home) {
  try {
    history.replaceState(null, "", location.href.split("#")[0] + formatLink(camera, home));
  } catch {
    // A sandboxed frame may not, and has no address bar.
  }
}

async function start() {
  const canvas = /** @type {HTMLCanvasElement} */ (element("canvas"));
  const gl = canvas.getContext("webgl2", {
    antialias: false,
    depth: false,
    powerPreference: "high-performance",
  });
  if (!gl) return showStatus(NO_WEBGL2);
  const settings = embeddedSettings();

  /** @type {{camera: Camera, text: string} | undefined} */
  let linkError;
  const loop = new RenderLoop(gl, settings, () => {
    if (linkError?.camera === loop.camera) return showStatus(linkError.text); // until the camera moves
    showStatus("");
    showLink(loop.camera, settings.home);
  });
  const followLink = () => {
    try {
      loop.jumpTo(parseLink(location.hash, settings.home));
    } catch (error) {
      if (!(error instanceof RangeError)) throw error;
      linkError = { camera: { ...loop.camera }, text: `The link's camera is ignored: ${error.message}.` };
      loop.jumpTo(linkError.camera);
    }
  };
  const load = () =>
    loop.load().catch((error) => {
      if (!gl.isContextLost()) showStatus(error.message);
    });

  const controls = new Controls(canvas, settings, loop);
  controls.listen();
  element("reset").addEventListener("click", () => controls.reset());
  window.addEventListener("hashchange", followLink);
  window.addEventListener("resize", () => loop.redraw());
  watchPixelRatio(() => loop.redraw());
  canvas.addEventListener("webglcontextlost", (event) => {
    event.preventDefault(); // asks for it to be restored
    loop.unload();
    showStatus("The browser has reset its graphics. If the splats do not come back, reload the page.");
  });
  canvas.addEventListener("webglcontextrestored", load);
  followLink();
  await load();
}

window.addEventListener("error", (event) => showStatus(event.error?.message ?? event.message));
start().catch((error) => showStatus(error.message));

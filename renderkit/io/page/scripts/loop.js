// Holds the camera, and draws a frame only when it, the window or the splats' order has changed.

import { cameraAxes } from "./camera.js";
import { Renderer } from "./renderer.js";
import { uploadSog } from "./sog.js";
import { Sorter } from "./sorter.js";

/** @import { Camera } from "./camera.js" */
/** @import { Settings } from "./embedded.js" */
/** @import { GL } from "./gl.js" */

// The camera is at rest once it has been still for this long.
const REST_MS = 200;
// The resolutions for a moving camera, as fractions of the full one.
const MOTION_SCALES = [1, 0.7, 0.5, 0.35];
// After this many frames in a row that are all slow, or all fast, a moving camera takes the next resolution.
const STREAK = 4;
// Slow is under 25 frames a second, as a phone that saves power draws only 30. Fast is over 50.
const SLOW_MS = 40;
const FAST_MS = 20;

export class RenderLoop {
  #gl;
  #canvas;
  #settings;
  #onRest;
  /** @type {{renderer: Renderer, sorter: Sorter} | undefined} */
  #loaded;
  #isScheduled = false;
  /** The timer that ends a motion, or 0 at rest. */
  #restTimer = 0;
  #motionLevel = 0;
  /** Counts up in slow frames, and down in fast ones. */
  #streak = 0;
  #lastFrameTime = Number.NaN;

  /**
   * @param {GL} gl
   * @param {Settings} settings
   * @param {() => void} onRest Called after a frame that is final: sorted, and at full resolution.
   */
  constructor(gl, settings, onRest) {
    this.#gl = gl;
    this.#canvas = /** @type {HTMLCanvasElement} */ (gl.canvas);
    this.#settings = settings;
    this.#onRest = onRest;
    this.camera = settings.home;
  }

  /** Puts the splats on the GPU: at the start, and after the context has been lost. */
  async load() {
    const { splats, means } = await uploadSog(this.#gl, this.#settings.sog);
    const renderer = new Renderer(this.#gl, this.#settings, splats);
    const sorter = new Sorter(means, (order) => {
      renderer.setOrder(order);
      this.redraw();
    });
    this.unload();
    this.#loaded = { renderer, sorter };
    this.redraw();
  }

  unload() {
    this.#loaded?.sorter.stop();
    this.#loaded = undefined;
  }

  /** @param {Camera} camera */
  jumpTo(camera) {
    this.camera = camera;
    this.redraw();
  }

  /**
   * Sets the camera as one step of a motion, during which a slow device draws fewer pixels.
   * @param {Camera} camera
   */
  moveTo(camera) {
    clearTimeout(this.#restTimer);
    this.#restTimer = setTimeout(() => {
      this.#restTimer = 0;
      this.redraw();
    }, REST_MS);
    this.jumpTo(camera);
  }

  /** @type {Renderer["depthAt"]} */
  depthAt = (x, y) => this.#loaded?.renderer.depthAt(x, y) ?? 0;

  /** Schedules a frame. */
  redraw() {
    this.#canvas.setAttribute("aria-busy", "true");
    if (!this.#isScheduled) requestAnimationFrame((time) => this.#frame(time));
    this.#isScheduled = true;
  }

  /** @param {number} time In milliseconds. */
  #frame(time) {
    this.#isScheduled = false;
    if (!this.#loaded) return;
    const { renderer, sorter } = this.#loaded;
    const isMoving = this.#restTimer !== 0;
    sorter.request(cameraAxes(this.camera).forward);
    // Only a moving camera is drawn in the last order. The sort that is running ends in another frame.
    if (sorter.isBusy && !(isMoving && sorter.hasSorted)) return;
    if (isMoving) this.#adaptResolution(time - this.#lastFrameTime);
    this.#lastFrameTime = isMoving ? time : Number.NaN;
    this.#resizeCanvas(isMoving ? MOTION_SCALES[this.#motionLevel] : 1);
    renderer.draw(this.camera);
    if (isMoving) return;
    this.#canvas.setAttribute("aria-busy", "false");
    this.#onRest();
  }

  /** @param {number} interval Since the last frame of this motion, in milliseconds. NaN for its first. */
  #adaptResolution(interval) {
    if (interval > SLOW_MS) this.#streak = Math.max(this.#streak, 0) + 1;
    else if (interval < FAST_MS) this.#streak = Math.min(this.#streak, 0) - 1;
    else this.#streak = 0;
    if (Math.abs(this.#streak) < STREAK) return;
    const level = this.#motionLevel + Math.sign(this.#streak);
    this.#motionLevel = Math.min(Math.max(level, 0), MOTION_SCALES.length - 1);
    this.#streak = 0;
  }

  /** @param {number} fraction Of the screen's resolution. */
  #resizeCanvas(fraction) {
    const canvas = this.#canvas;
    const { width, height } = canvas.getBoundingClientRect();
    const [columns, rows] = [width, height].map((length) =>
      Math.max(Math.round(length * devicePixelRatio * fraction), 1),
    );
    // Setting a size clears the canvas and may reallocate it, even if it is the same.
    if (canvas.width !== columns) canvas.width = columns;
    if (canvas.height !== rows) canvas.height = rows;
  }
}

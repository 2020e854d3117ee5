// Turns mouse, touch and key events into changes of the camera.

import { dolly, focalLength, orbit, pan, pivotDistance, toWorld } from "./camera.js";
import { add, multiply } from "./vector.js";

/** @import { Camera } from "./camera.js" */
/** @import { Settings } from "./embedded.js" */
/** @import { RenderLoop } from "./loop.js" */

// A drag across the window's shorter side orbits by this many radians.
const DRAG_RADIANS = Math.PI;
// The logarithm of the dolly's factor, for each unit of a wheel event's `deltaMode`: a pixel, a line, a page.
const WHEEL_RATES = [0.0015, 0.05, 0.5];
// A trackpad's pinch arrives as small wheel events with Ctrl held.
const PINCH_GAIN = 6;
const MAX_WHEEL_STEP = 0.5;
// The distance to the pivot stays within this factor of the home camera's.
const MAX_ZOOM = 1e4;
// In radians, and in fractions of the distance to the pivot.
const KEY_STEP = 0.05;
const DOUBLE_CLICK_MS = 500;

/**
 * Whether two events are at one place, to within the CSS pixels by which a finger or a mouse strays.
 * @type {(a: PointerEvent, b: PointerEvent) => boolean}
 */
const isNear = (a, b) =>
  Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY) < (a.pointerType === "mouse" ? 4 : 24);

/**
 * By `KeyboardEvent.code`, so that WASD keeps its place in any layout.
 * @type {Record<string, ((camera: Camera) => Camera) | undefined>}
 */
const KEY_MOVES = {
  ArrowLeft: (camera) => orbit(camera, -KEY_STEP, 0),
  ArrowRight: (camera) => orbit(camera, KEY_STEP, 0),
  ArrowUp: (camera) => orbit(camera, 0, KEY_STEP),
  ArrowDown: (camera) => orbit(camera, 0, -KEY_STEP),
  KeyW: (camera) => pan(camera, [0, 0, KEY_STEP]),
  KeyS: (camera) => pan(camera, [0, 0, -KEY_STEP]),
  KeyA: (camera) => pan(camera, [-KEY_STEP, 0, 0]),
  KeyD: (camera) => pan(camera, [KEY_STEP, 0, 0]),
  KeyQ: (camera) => pan(camera, [0, KEY_STEP, 0]),
  KeyE: (camera) => pan(camera, [0, -KEY_STEP, 0]),
};

export class Controls {
  /**
   * The pointers that are down, by their ids, in CSS pixels.
   * @type {Map<number, {x: number, y: number}>}
   */
  #pointers = new Map();
  /**
   * The last two presses, as long as neither became a drag.
   * @type {PointerEvent[]}
   */
  #presses = [];
  #canvas;
  #settings;
  #loop;

  /**
   * @param {HTMLCanvasElement} canvas It fills the window.
   * @param {Settings} settings
   * @param {RenderLoop} loop
   */
  constructor(canvas, settings, loop) {
    this.#canvas = canvas;
    this.#settings = settings;
    this.#loop = loop;
  }

  listen() {
    const canvas = this.#canvas;
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
      const isPlain = this.#pointers.size === 1 && event.button === 0;
      this.#presses = isPlain ? [...this.#presses.slice(-1), event] : [];
    });
    canvas.addEventListener("pointermove", (event) => this.#drag(event));
    canvas.addEventListener("pointerup", (event) => this.#release(event));
    canvas.addEventListener("pointercancel", (event) => this.#pointers.delete(event.pointerId));
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("wheel", (event) => this.#scroll(event), { passive: false });
    window.addEventListener("keydown", (event) => this.#press(event));
  }

  reset() {
    this.#loop.jumpTo(this.#settings.home);
  }

  /** The focal length, in CSS pixels. */
  get #focal() {
    const { clientWidth, clientHeight } = this.#canvas;
    return focalLength(this.#loop.camera, this.#settings.aspect, clientWidth, clientHeight);
  }

  /** @param {PointerEvent} event */
  #drag(event) {
    const from = this.#pointers.get(event.pointerId);
    if (!from) return;
    const to = { x: event.clientX, y: event.clientY };
    const [dx, dy] = [to.x - from.x, to.y - from.y];
    if (!dx && !dy) return;
    this.#pointers.set(event.pointerId, to);
    this.#presses = this.#presses.filter((press) => isNear(press, event));
    const other = [...this.#pointers.values()].find((pointer) => pointer !== to);
    const fingers = this.#pointers.size;
    if (other || event.buttons > 1 || event.shiftKey || event.ctrlKey || event.metaKey) {
      // What lies at the pivot's depth follows the pointers' centroid.
      const perPixel = -1 / (this.#focal * fingers);
      this.#loop.moveTo(pan(this.#loop.camera, [dx * perPixel, dy * perPixel, 0]));
    } else {
      const perPixel = DRAG_RADIANS / Math.min(this.#canvas.clientWidth, this.#canvas.clientHeight);
      this.#loop.moveTo(orbit(this.#loop.camera, -dx * perPixel, dy * perPixel));
    }
    if (other && fingers === 2) {
      const [before, after] = [from, to].map(({ x, y }) => Math.max(Math.hypot(x - other.x, y - other.y), 1));
      this.#zoom(before / after);
    }
  }

  /**
   * Recognises a double click or tap. Browsers differ in whether a finger fires `dblclick`.
   * @param {PointerEvent} event
   */
  #release(event) {
    this.#pointers.delete(event.pointerId);
    const [first, second] = this.#presses;
    if (!second || !isNear(first, second) || second.timeStamp - first.timeStamp > DOUBLE_CLICK_MS) return;
    this.#presses = [];
    this.#setPivot(event);
  }

  /** @param {WheelEvent} event */
  #scroll(event) {
    event.preventDefault();
    const step = WHEEL_RATES[event.deltaMode] * event.deltaY * (event.ctrlKey ? PINCH_GAIN : 1);
    this.#zoom(Math.exp(Math.min(Math.max(step, -MAX_WHEEL_STEP), MAX_WHEEL_STEP)));
  }

  /** @param {number} factor On the distance to the pivot. */
  #zoom(factor) {
    const relative = (factor * pivotDistance(this.#loop.camera)) / pivotDistance(this.#settings.home);
    if (factor < 1 ? relative > 1 / MAX_ZOOM : relative < MAX_ZOOM) {
      this.#loop.moveTo(dolly(this.#loop.camera, factor));
    }
  }

  /** @param {MouseEvent} event */
  #setPivot({ clientX, clientY }) {
    const { clientWidth, clientHeight } = this.#canvas;
    const depth = this.#loop.depthAt(clientX / clientWidth, clientY / clientHeight);
    if (!depth) return;
    const camera = this.#loop.camera;
    const [x, y] = [clientX - clientWidth / 2, clientY - clientHeight / 2];
    const ray = toWorld(camera, [x / this.#focal, y / this.#focal, 1]);
    this.#loop.jumpTo({ ...camera, lookAt: add(camera.position, multiply(ray, depth)) });
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return; // the browser's own shortcuts
    const move = KEY_MOVES[event.code];
    if (move) this.#loop.moveTo(move(this.#loop.camera));
    else if (["+", "="].includes(event.key)) this.#zoom(Math.exp(-2 * KEY_STEP));
    else if (event.key === "-") this.#zoom(Math.exp(2 * KEY_STEP));
    else if (event.key.toLowerCase() === "r") this.reset();
    else return;
    event.preventDefault();
  }
}

// Keeps the splats' order up to date, through the worker of sort_worker.js.

import { embeddedText } from "./embedded.js";
import { norm, subtract } from "./vector.js";

/** @import { QuantizedMeans } from "./sog.js" */
/** @import { Vector } from "./vector.js" */

// Directions that are closer than this differ only by rounding.
const SAME_DIRECTION = 1e-9;

/** The order by camera-space depth depends only on the view's direction, so a pan or a dolly needs no sort. */
export class Sorter {
  #worker;
  /**
   * The array that goes to and fro. The worker has it while it sorts.
   * @type {Uint32Array | undefined}
   */
  #order;
  /** @type {Vector} */
  #direction = [0, 0, 0];
  /** Whether any sort has finished. */
  hasSorted = false;

  /**
   * @param {QuantizedMeans} means Their arrays are transferred to the worker.
   * @param {(order: Uint32Array) => void} onSorted
   */
  constructor(means, onSorted) {
    const source = new Blob([embeddedText("sort_worker.js")], { type: "text/javascript" });
    this.#worker = new Worker(URL.createObjectURL(source));
    this.#order = new Uint32Array(means.low.length / 4);
    this.#worker.onerror = (event) =>
      reportError(new Error(`The splats cannot be sorted. ${event.message ?? ""}`));
    this.#worker.onmessage = (/** @type {MessageEvent<Uint32Array>} */ { data }) => {
      this.#order = data;
      this.hasSorted = true;
      onSorted(data);
    };
    this.#worker.postMessage(means, [means.low.buffer, means.high.buffer]);
  }

  get isBusy() {
    return !this.#order;
  }

  /**
   * Starts a sort for a unit direction, unless one is running or the order is already for it.
   * @param {Vector} direction
   */
  request(direction) {
    if (!this.#order || norm(subtract(direction, this.#direction)) < SAME_DIRECTION) return;
    this.#worker.postMessage({ direction, order: this.#order }, [this.#order.buffer]);
    this.#direction = direction;
    this.#order = undefined;
  }

  stop() {
    this.#worker.terminate();
  }
}

// An LSD radix sort of points by depth. Its keys are whole float32s, so a distant sky costs no precision.

/** @import { Vector } from "./vector.js" */

const RADIX_BITS = 11;
const RADIX = 1 << RADIX_BITS;
const DIGIT_MASK = RADIX - 1;

export class DepthSort {
  #points;
  #keys;
  #spareKeys;
  #spareOrder;

  /** @param {Float32Array} points Rows of x, y and z. */
  constructor(points) {
    this.#points = points;
    this.#keys = new Int32Array(points.length / 3);
    this.#spareKeys = new Int32Array(this.#keys.length);
    this.#spareOrder = new Uint32Array(this.#keys.length);
  }

  /**
   * Fills `order` with the points' indices, furthest along `direction` first. On a tie the higher index is
   * first, and so lies behind, as in the kernels.
   * @param {Vector} direction
   * @param {Uint32Array} order
   */
  sort([x, y, z], order) {
    const [points, keys, indices] = [this.#points, this.#keys, this.#spareOrder];
    const depths = new Float32Array(keys.buffer);
    const [low, middle, high] = [0, 1, 2].map(() => new Int32Array(RADIX));
    for (let i = 0, index = keys.length - 1; index >= 0; i++, index--) {
      depths[i] = x * points[3 * index] + y * points[3 * index + 1] + z * points[3 * index + 2];
      // As unsigned integers, these fall as the floats rise.
      const key = keys[i] ^ (~(keys[i] >> 31) & 0x7fffffff);
      keys[i] = key;
      indices[i] = index;
      low[key & DIGIT_MASK]++;
      middle[(key >>> RADIX_BITS) & DIGIT_MASK]++;
      high[key >>> (2 * RADIX_BITS)]++;
    }
    scatter(low, 0, keys, indices, this.#spareKeys, order);
    scatter(middle, RADIX_BITS, this.#spareKeys, order, keys, indices);
    scatter(high, 2 * RADIX_BITS, keys, indices, this.#spareKeys, order);
  }
}

/**
 * One stable pass of counting sort, on the digit at bit `shift`. It uses up that digit's histogram.
 * @param {Int32Array} histogram
 * @param {number} shift
 * @param {Int32Array} keys
 * @param {Uint32Array} indices
 * @param {Int32Array} sortedKeys
 * @param {Uint32Array} sortedIndices
 */
function scatter(histogram, shift, keys, indices, sortedKeys, sortedIndices) {
  for (let digit = 0, start = 0; digit < RADIX; digit++) {
    const count = histogram[digit];
    histogram[digit] = start;
    start += count;
  }
  for (let i = 0; i < keys.length; i++) {
    const key = keys[i];
    const slot = histogram[(key >>> shift) & DIGIT_MASK]++;
    sortedKeys[slot] = key;
    sortedIndices[slot] = indices[i];
  }
}

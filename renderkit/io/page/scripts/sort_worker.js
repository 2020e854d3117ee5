// The worker. Its first message is the means, and each later one asks for their order along a direction.

import { DepthSort } from "./depth_sort.js";

/** @import { QuantizedMeans } from "./sog.js" */
/** @import { Vector } from "./vector.js" */

self.onmessage = (/** @type {MessageEvent<QuantizedMeans>} */ { data: means }) => {
  const depthSort = new DepthSort(decodeMeans(means));
  self.onmessage = (/** @type {MessageEvent<{direction: Vector, order: Uint32Array}>} */ { data }) => {
    depthSort.sort(data.direction, data.order);
    self.postMessage(data.order, { transfer: [data.order.buffer] });
  };
};

/**
 * The means as rows of x, y and z.
 * @param {QuantizedMeans} means
 */
function decodeMeans({ count, low, high, mins, maxs }) {
  const points = new Float32Array(3 * count);
  for (let axis = 0; axis < 3; axis++) {
    const levels = Float32Array.from({ length: 65536 }, (_, level) => {
      const log = mins[axis] + (level / 65535) * (maxs[axis] - mins[axis]);
      return Math.sign(log) * Math.expm1(Math.abs(log));
    });
    for (let i = 0; i < count; i++)
      points[3 * i + axis] = levels[low[4 * i + axis] | (high[4 * i + axis] << 8)];
  }
  return points;
}

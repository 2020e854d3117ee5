// 3D vectors, in float64.

/** @typedef {[number, number, number]} Vector */

/** @type {(a: Vector, b: Vector) => Vector} */
export const add = (a, b) => [a[0] + b[0], a[1] + b[1], a[2] + b[2]];

/** @type {(a: Vector, b: Vector) => Vector} */
export const subtract = (a, b) => [a[0] - b[0], a[1] - b[1], a[2] - b[2]];

/** @type {(v: Vector, factor: number) => Vector} */
export const multiply = (v, factor) => [v[0] * factor, v[1] * factor, v[2] * factor];

/** @type {(a: Vector, b: Vector) => number} */
export const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];

/** @type {(a: Vector, b: Vector) => Vector} */
export const cross = (a, b) => [
  a[1] * b[2] - a[2] * b[1],
  a[2] * b[0] - a[0] * b[2],
  a[0] * b[1] - a[1] * b[0],
];

/** @type {(v: Vector) => number} */
export const norm = (v) => Math.hypot(...v);

/** @type {(v: Vector) => Vector} */
export const normalize = (v) => multiply(v, 1 / norm(v));

/**
 * Rotates about a unit axis, by Rodrigues' formula.
 * @type {(v: Vector, axis: Vector, radians: number) => Vector}
 */
export const rotate = (v, axis, radians) => {
  const across = cross(axis, v);
  return add(
    v,
    add(multiply(across, Math.sin(radians)), multiply(cross(axis, across), 1 - Math.cos(radians))),
  );
};

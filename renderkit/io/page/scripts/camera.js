// An orbit camera, as an immutable value in the splats' own coordinates.

import { add, cross, dot, multiply, norm, normalize, rotate, subtract } from "./vector.js";

/** @import { Vector } from "./vector.js" */

/**
 * @typedef {object} Camera
 * @property {Vector} position
 * @property {Vector} lookAt The orbit's pivot.
 * @property {Vector} up The orbit's axis.
 * @property {number} fov The vertical field of view of the scene's image, in degrees.
 */

// The sine under which two directions are taken to be parallel.
const PARALLEL_EPS = 1e-9;
// An orbit stops this many radians from its poles, where it would have no azimuth.
const POLE_MARGIN = 1e-3;

/** @param {Camera} camera */
export function pivotDistance(camera) {
  return norm(subtract(camera.lookAt, camera.position));
}

/**
 * The camera's unit axes, as `look_along` of geometry/camera_math.py gives them.
 * @param {Camera} camera
 */
export function cameraAxes(camera) {
  const forward = normalize(subtract(camera.lookAt, camera.position));
  const up = normalize(camera.up);
  const candidates = [cross(forward, up), cross(up, [0, 0, 1])];
  const right = normalize(candidates.find((axis) => norm(axis) > PARALLEL_EPS) ?? [1, 0, 0]);
  return { right, down: cross(forward, right), forward };
}

/**
 * The focal length in pixels at which an image of this aspect ratio just fits in the window.
 * @type {(camera: Camera, aspect: number, width: number, height: number) => number}
 */
export const focalLength = (camera, aspect, width, height) =>
  Math.min(height, width / aspect) / (2 * Math.tan((camera.fov * Math.PI) / 360));

/**
 * Converts an offset from the camera's axes (right, down, forward) to the world's.
 * @type {(camera: Camera, offset: Vector) => Vector}
 */
export const toWorld = (camera, [x, y, z]) => {
  const { right, down, forward } = cameraAxes(camera);
  return add(add(multiply(right, x), multiply(down, y)), multiply(forward, z));
};

/**
 * Orbits the pivot, by radians to the camera's right and upwards.
 * @type {(camera: Camera, azimuth: number, elevation: number) => Camera}
 */
export const orbit = (camera, azimuth, elevation) => {
  const up = normalize(camera.up);
  const offset = subtract(camera.position, camera.lookAt);
  const polar = Math.atan2(norm(cross(offset, up)), dot(offset, up));
  const limited = Math.min(Math.max(polar - elevation, POLE_MARGIN), Math.PI - POLE_MARGIN);
  const elevated = rotate(offset, cameraAxes(camera).right, limited - polar);
  return { ...camera, position: add(camera.lookAt, rotate(elevated, up, azimuth)) };
};

/**
 * Moves the camera and its pivot along the camera's axes, in units of the distance between them.
 * @type {(camera: Camera, offset: Vector) => Camera}
 */
export const pan = (camera, offset) => {
  const step = multiply(toWorld(camera, offset), pivotDistance(camera));
  return { ...camera, position: add(camera.position, step), lookAt: add(camera.lookAt, step) };
};

/**
 * Multiplies the distance to the pivot.
 * @type {(camera: Camera, factor: number) => Camera}
 */
export const dolly = (camera, factor) => ({
  ...camera,
  position: add(camera.lookAt, multiply(subtract(camera.position, camera.lookAt), factor)),
});

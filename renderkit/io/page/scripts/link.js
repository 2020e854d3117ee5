// The camera in the URL's fragment, such as `#position=0,1,3&look_at=0,0,0&up=0,1,0&fov=45`.

import { pivotDistance } from "./camera.js";
import { norm } from "./vector.js";

/** @import { Camera } from "./camera.js" */
/** @import { Vector } from "./vector.js" */

// Positions keep this many digits relative to the camera's distance, which is well under a pixel.
const LINK_DIGITS = 6;

/**
 * The camera that a fragment names, with `home`'s values for the keys that it leaves out.
 * @param {string} fragment
 * @param {Camera} home
 * @throws {RangeError} If a value is invalid.
 */
export function parseLink(fragment, home) {
  const keys = new URLSearchParams(fragment.slice(1));
  /** @type {(key: string, fallback: number[]) => number[]} */
  const numbers = (key, fallback) => {
    const values =
      keys
        .get(key)
        ?.split(",")
        .map((text) => Number(text.trim() || Number.NaN)) ?? fallback;
    if (values.length === fallback.length && values.every(Number.isFinite)) return values;
    throw new RangeError(`${key} needs ${fallback.length} number(s)`);
  };
  const camera = {
    position: /** @type {Vector} */ (numbers("position", home.position)),
    lookAt: /** @type {Vector} */ (numbers("look_at", home.lookAt)),
    up: /** @type {Vector} */ (numbers("up", home.up)),
    fov: numbers("fov", [home.fov])[0],
  };
  if (!pivotDistance(camera)) throw new RangeError("position and look_at are the same point");
  if (!norm(camera.up)) throw new RangeError("up is no direction");
  if (camera.fov <= 0 || camera.fov >= 180) throw new RangeError("fov must lie between 0 and 180");
  return camera;
}

/**
 * The fragment that names a camera. It leaves out what is the same as in `home`.
 * @param {Camera} camera
 * @param {Camera} home
 */
export function formatLink(camera, home) {
  const decimals = Math.min(Math.max(LINK_DIGITS - Math.floor(Math.log10(pivotDistance(camera))), 0), 100);
  /** @type {(camera: Camera) => string[]} */
  const pairs = ({ position, lookAt, up, fov }) => [
    `position=${position.map((value) => Number(value.toFixed(decimals)))}`,
    `look_at=${lookAt.map((value) => Number(value.toFixed(decimals)))}`,
    `up=${up}`,
    `fov=${fov}`,
  ];
  const unchanged = pairs(home);
  const changed = pairs(camera).filter((pair) => !unchanged.includes(pair));
  return changed.length ? `#${changed.join("&").replaceAll("e+", "e")}` : ""; // a plus would be read as a space
}

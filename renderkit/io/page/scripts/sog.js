// Uploads the page's SOG (version 2) as textures. They stay quantised: project.frag decodes them.

import { embeddedImage } from "./embedded.js";
import { createFramebuffer, createTexture } from "./gl.js";

/** @import { GL, Uniforms } from "./gl.js" */

/**
 * @typedef {object} SogMeta SOG's meta.json.
 * @property {number} count
 * @property {{files: string[], mins: number[], maxs: number[]}} means
 * @property {{files: string[]}} quats
 * @property {{files: string[], codebook: number[]}} scales
 * @property {{files: string[], codebook: number[]}} sh0
 * @property {{files: string[], codebook: number[], bands: number}} [shN]
 */

/**
 * @typedef {object} QuantizedMeans
 * @property {number} count
 * @property {Uint8Array} low The low bytes, as RGBA.
 * @property {Uint8Array} high
 * @property {number[]} mins
 * @property {number[]} maxs
 */

/** @typedef {{count: number, width: number, height: number, uniforms: Uniforms}} SplatTextures */
/** @typedef {{texture: WebGLTexture, width: number, height: number}} UploadedImage */

const CODEBOOK_SIZE = 256;

/**
 * @param {GL} gl
 * @param {SogMeta} meta
 * @returns {Promise<{splats: SplatTextures, means: QuantizedMeans}>}
 */
export async function uploadSog(gl, { count, means, quats, scales, sh0, shN }) {
  const names = [means, quats, scales, sh0, shN].flatMap((section) => section?.files ?? []);
  const images = await Promise.all(names.map((name) => uploadImage(gl, name)));
  const [low, high, quatImage, scaleImage, sh0Image, palette, labels] = images;

  const codebooks = createTexture(gl, gl.RG32F, CODEBOOK_SIZE, 1);
  const pairs = Float32Array.from(
    { length: 2 * CODEBOOK_SIZE },
    (_, i) => (i % 2 ? sh0 : scales).codebook[i >> 1],
  );
  gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, 0, CODEBOOK_SIZE, 1, gl.RG, gl.FLOAT, pairs);

  const uniforms = {
    meansLow: low.texture,
    meansHigh: high.texture,
    meansMin: means.mins,
    meansMax: means.maxs,
    quats: quatImage.texture,
    scales: scaleImage.texture,
    sh0: sh0Image.texture,
    codebooks,
    shCount: shN ? (shN.bands + 1) ** 2 - 1 : 0,
    // A sampler needs a texture even if it is never read.
    palette: shN ? decodePalette(gl, palette, shN.codebook) : codebooks,
    labels: shN ? labels.texture : codebooks,
  };
  return {
    splats: { count, width: low.width, height: low.height, uniforms },
    means: { count, low: readBytes(gl, low), high: readBytes(gl, high), mins: means.mins, maxs: means.maxs },
  };
}

/**
 * @param {GL} gl
 * @param {string} name
 * @returns {Promise<UploadedImage>}
 */
async function uploadImage(gl, name) {
  const image = await embeddedImage(name);
  const { width, height } = image;
  const limit = gl.getParameter(gl.MAX_TEXTURE_SIZE);
  if (Math.max(width, height) > limit) {
    throw new Error(`This device can show at most ${(limit ** 2).toLocaleString("en")} splats.`);
  }
  const texture = createTexture(gl, gl.RGBA8, width, height);
  gl.pixelStorei(gl.UNPACK_COLORSPACE_CONVERSION_WEBGL, gl.NONE);
  gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, 0, gl.RGBA, gl.UNSIGNED_BYTE, image);
  return { texture, width, height };
}

/**
 * @param {GL} gl
 * @param {UploadedImage} image
 */
function readBytes(gl, { texture, width, height }) {
  const framebuffer = createFramebuffer(gl, [texture]);
  const bytes = new Uint8Array(4 * width * height);
  gl.readPixels(0, 0, width, height, gl.RGBA, gl.UNSIGNED_BYTE, bytes);
  gl.deleteFramebuffer(framebuffer);
  return bytes;
}

/**
 * Replaces the palette by one of floats, which saves each splat up to 45 look-ups a frame.
 * @param {GL} gl
 * @param {UploadedImage} palette
 * @param {number[]} codebook
 */
function decodePalette(gl, palette, codebook) {
  const indices = readBytes(gl, palette);
  gl.deleteTexture(palette.texture);
  const values = new Float32Array(indices.length);
  for (let i = 0; i < values.length; i++) values[i] = codebook[indices[i]];
  const texture = createTexture(gl, gl.RGBA16F, palette.width, palette.height);
  gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, 0, palette.width, palette.height, gl.RGBA, gl.FLOAT, values);
  return texture;
}

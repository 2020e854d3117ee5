// Draws the splats in three passes: projects each once, blends their quads back to front, and presents.

import { cameraAxes, focalLength, pivotDistance } from "./camera.js";
import { embeddedText } from "./embedded.js";
import { createFramebuffer, createProgram, createTexture } from "./gl.js";
import { multiply, subtract } from "./vector.js";

/** @import { Camera } from "./camera.js" */
/** @import { Settings } from "./embedded.js" */
/** @import { GL, Uniforms } from "./gl.js" */
/** @import { SplatTextures } from "./sog.js" */

// The quads in one instance. GPUs are slow with instances of only four vertices.
const BATCH_SIZE = 4096;
const QUAD_CORNERS = [0, 1, 2, 2, 1, 3];
// Closer to the pivot than this fraction of the home camera's distance, the near plane shrinks in proportion.
const CLOSE_UP = 0.1;
const NO_FAR_PLANE = 3e38;

export class Renderer {
  #gl;
  #settings;
  #splats;
  #programs;
  #textures;
  #projected;
  #blendFormat;
  /** @type {{texture: WebGLTexture, framebuffer: WebGLFramebuffer, size: number[]} | undefined} */
  #image;

  /**
   * @param {GL} gl
   * @param {Settings} settings
   * @param {SplatTextures} splats
   */
  constructor(gl, settings, splats) {
    this.#gl = gl;
    this.#settings = settings;
    this.#splats = splats;
    const [fullscreen, quads, falloff] = ["fullscreen.vert", "splat.vert", "splat.frag"].map(embeddedText);
    this.#programs = {
      project: createProgram(gl, fullscreen, embeddedText("project.frag")),
      blend: createProgram(gl, quads, falloff),
      pick: createProgram(gl, quads, falloff.replace("\n", "\n#define PICK\n")),
      present: createProgram(gl, fullscreen, embeddedText("present.frag")),
    };
    const [order, ellipses, appearances] = [gl.R32UI, gl.RGBA32UI, gl.RGBA32UI].map((format) =>
      createTexture(gl, format, splats.width, splats.height),
    );
    this.#textures = { order, ellipses, appearances };
    this.#projected = createFramebuffer(gl, [ellipses, appearances]);
    // 8 bits would round after every splat, and clamp the colours that pass 1 before they are blended.
    const hasFloats =
      gl.getExtension("EXT_color_buffer_float") ?? gl.getExtension("EXT_color_buffer_half_float");
    this.#blendFormat = hasFloats ? gl.RGBA16F : gl.RGBA8;

    const indices = Uint16Array.from(
      { length: 6 * BATCH_SIZE },
      (_, i) => 4 * Math.floor(i / 6) + QUAD_CORNERS[i % 6],
    );
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
    gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, indices, gl.STATIC_DRAW);
    gl.blendFunc(gl.ONE, gl.ONE_MINUS_SRC_ALPHA);
    gl.disable(gl.DITHER);
    if (gl.getError() === gl.OUT_OF_MEMORY)
      throw new Error("This device has too little memory for these splats.");
  }

  /** @param {Uint32Array} order The splats' indices from back to front, padded to the textures' size. */
  setOrder(order) {
    const gl = this.#gl;
    const { width, height } = this.#splats;
    gl.bindTexture(gl.TEXTURE_2D, this.#textures.order);
    gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, 0, width, height, gl.RED_INTEGER, gl.UNSIGNED_INT, order);
  }

  /**
   * Draws a frame at the size of the canvas.
   * @param {Camera} camera
   */
  draw(camera) {
    const gl = this.#gl;
    const size = [gl.drawingBufferWidth, gl.drawingBufferHeight];
    this.#project(camera, size);

    const image = this.#imageOfSize(size);
    gl.bindFramebuffer(gl.FRAMEBUFFER, image.framebuffer);
    gl.clearBufferfv(gl.COLOR, 0, [...this.#settings.background, 1]);
    gl.enable(gl.BLEND);
    this.#drawQuads(this.#programs.blend, [0, 0], size);
    gl.disable(gl.BLEND);

    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    this.#programs.present({ image: image.texture });
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  }

  /**
   * The depth of the nearest solid splat at a point of the last frame, or 0 if there is none.
   * @param {number} x A fraction of the width.
   * @param {number} y A fraction of the height, from the top.
   */
  depthAt(x, y) {
    if (!this.#image) return 0;
    const gl = this.#gl;
    const [width, height] = this.#image.size;
    const texture = createTexture(gl, gl.RGBA32UI, 1, 1);
    const framebuffer = createFramebuffer(gl, [texture]);
    this.#drawQuads(this.#programs.pick, [x * width - 0.5, y * height - 0.5], [1, 1]);
    const bits = new Uint32Array(4);
    gl.readPixels(0, 0, 1, 1, gl.RGBA_INTEGER, gl.UNSIGNED_INT, bits);
    gl.deleteFramebuffer(framebuffer);
    gl.deleteTexture(texture);
    return new Float32Array(bits.buffer)[0] / this.#settings.scale;
  }

  /**
   * @param {Camera} camera
   * @param {number[]} size
   */
  #project(camera, size) {
    const gl = this.#gl;
    const { home, aspect, near, far, scale, blur, antialiased } = this.#settings;
    const { right, down, forward } = cameraAxes(camera);
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.#projected);
    gl.viewport(0, 0, this.#splats.width, this.#splats.height);
    this.#programs.project({
      ...this.#splats.uniforms,
      rotation: [...right, ...down, ...forward],
      position: multiply(subtract(camera.position, home.lookAt), scale),
      size,
      focal: focalLength(camera, aspect, size[0], size[1]),
      near: scale * near * Math.min(pivotDistance(camera) / (CLOSE_UP * pivotDistance(home)), 1),
      far: far ? scale * far : NO_FAR_PLANE,
      blur,
      antialiased,
    });
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  }

  /**
   * Draws the projected splats within a rectangle of the image.
   * @param {(uniforms: Uniforms) => void} program
   * @param {number[]} origin
   * @param {number[]} size
   */
  #drawQuads(program, origin, size) {
    const gl = this.#gl;
    const { count } = this.#splats;
    gl.viewport(0, 0, size[0], size[1]);
    program({ ...this.#textures, count, batchSize: BATCH_SIZE, origin, size });
    gl.drawElementsInstanced(
      gl.TRIANGLES,
      6 * BATCH_SIZE,
      gl.UNSIGNED_SHORT,
      0,
      Math.ceil(count / BATCH_SIZE),
    );
  }

  /**
   * The target of blending, made anew if its size has changed.
   * @param {number[]} size
   */
  #imageOfSize(size) {
    const gl = this.#gl;
    if (this.#image?.size.every((length, i) => length === size[i])) return this.#image;
    gl.deleteFramebuffer(this.#image?.framebuffer ?? null);
    gl.deleteTexture(this.#image?.texture ?? null);
    const texture = createTexture(gl, this.#blendFormat, size[0], size[1]);
    this.#image = { texture, framebuffer: createFramebuffer(gl, [texture]), size };
    return this.#image;
  }
}

// WebGL2's textures, framebuffers and programs.

/** @typedef {WebGL2RenderingContext} GL */
/** @typedef {Record<string, WebGLTexture | number[] | number | boolean>} Uniforms */

/**
 * Creates and binds a texture for `texelFetch`.
 * @type {(gl: GL, format: GLenum, width: number, height: number) => WebGLTexture}
 */
export const createTexture = (gl, format, width, height) => {
  const texture = gl.createTexture();
  gl.bindTexture(gl.TEXTURE_2D, texture);
  gl.texStorage2D(gl.TEXTURE_2D, 1, format, width, height);
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
  return texture;
};

/**
 * Creates and binds a framebuffer that draws to these textures.
 * @type {(gl: GL, textures: WebGLTexture[]) => WebGLFramebuffer}
 */
export const createFramebuffer = (gl, textures) => {
  const framebuffer = gl.createFramebuffer();
  gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
  for (const [i, texture] of textures.entries()) {
    gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0 + i, gl.TEXTURE_2D, texture, 0);
  }
  gl.drawBuffers(textures.map((_, i) => gl.COLOR_ATTACHMENT0 + i));
  return framebuffer;
};

/**
 * Links a program. Returns a function that selects it and sets its uniforms, by name.
 * @type {(gl: GL, vertex: string, fragment: string) => (uniforms: Uniforms) => void}
 */
export const createProgram = (gl, vertex, fragment) => {
  const program = gl.createProgram();
  const shaders = [vertex, fragment].map((source, i) => {
    const shader = /** @type {WebGLShader} */ (gl.createShader(i ? gl.FRAGMENT_SHADER : gl.VERTEX_SHADER));
    gl.shaderSource(shader, source.replace(/\/\/.*/g, "")); // some compilers refuse Unicode in comments
    gl.compileShader(shader);
    gl.attachShader(program, shader);
    return shader;
  });
  gl.linkProgram(program);
  if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
    const logs = [...shaders.map((shader) => gl.getShaderInfoLog(shader)), gl.getProgramInfoLog(program)];
    throw new Error(`This browser cannot compile the page's shaders: ${logs.join(" ")}`);
  }
  const active = Array.from({ length: gl.getProgramParameter(program, gl.ACTIVE_UNIFORMS) }, (_, i) => {
    const { name, type } = /** @type {WebGLActiveInfo} */ (gl.getActiveUniform(program, i));
    return { name, type, location: gl.getUniformLocation(program, name) };
  });
  return (uniforms) => {
    gl.useProgram(program);
    let unit = 0;
    for (const { name, type, location } of active) {
      const value = uniforms[name];
      if (value instanceof WebGLTexture) {
        gl.activeTexture(gl.TEXTURE0 + unit);
        gl.bindTexture(gl.TEXTURE_2D, value);
        gl.uniform1i(location, unit++);
      } else if (value === undefined) throw new Error(`The uniform ${name} has no value.`);
      else if (type === gl.FLOAT_MAT3) gl.uniformMatrix3fv(location, false, /** @type {number[]} */ (value));
      else if (type === gl.FLOAT_VEC3) gl.uniform3fv(location, /** @type {number[]} */ (value));
      else if (type === gl.FLOAT_VEC2) gl.uniform2fv(location, /** @type {number[]} */ (value));
      else if (type === gl.FLOAT) gl.uniform1f(location, Number(value));
      else gl.uniform1i(location, Number(value));
    }
  };
};

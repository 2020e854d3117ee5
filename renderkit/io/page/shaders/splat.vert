#version 300 es
// A quad around each projected Gaussian, in sorted order. An instance is a batch of quads.
precision highp float;
precision highp int;
precision highp usampler2D;

uniform usampler2D order, ellipses, appearances;  // the last two are from project.frag
uniform int count, batchSize;
uniform vec2 origin, size;  // the viewport within the image, in pixels

// The same at all four corners. They are not `flat`, which Metal and Direct3D must emulate.
out vec3 centerAndDepth;
out vec4 toSigmas;  // the two axes, each over its standard deviation
out vec4 rgba;

// In pixels. A rasteriser snaps corners to as few as 4 bits of a pixel.
const float SNAP_MARGIN = 1.0 / 16.0;

ivec2 texel(int index) {
  int width = textureSize(order, 0).x;
  return ivec2(index % width, index / width);
}

void main() {
  gl_Position = vec4(0.0, 0.0, 2.0, 1.0);  // clipped
  int rank = gl_InstanceID * batchSize + (gl_VertexID >> 2);
  if (rank >= count) return;
  ivec2 splat = texel(int(texelFetch(order, texel(rank), 0).r));
  uvec4 appearance = texelFetch(appearances, splat, 0);
  if (appearance.w == 0u) return;
  vec4 ellipse = uintBitsToFloat(texelFetch(ellipses, splat, 0));

  vec2 axis = normalize(vec2(1.0, uintBitsToFloat(appearance.x))), across = vec2(-axis.y, axis.x);
  vec2 center = ellipse.xy - origin, sigmas = sqrt(ellipse.zw);
  centerAndDepth = vec3(center, uintBitsToFloat(appearance.y));
  toSigmas = vec4(axis / sigmas.x, across / sigmas.y);
  rgba = vec4(unpackHalf2x16(appearance.z), unpackHalf2x16(appearance.w));

  // The quad ends where alpha falls to 1/255, or past the viewport, as far corners are clipped imprecisely.
  vec2 radii = sqrt(2.0 * max(log(255.0 * rgba.a), 0.0)) * sigmas + SNAP_MARGIN;
  vec2 toMiddle = (0.5 * size - center) * mat2(axis, across);
  vec2 side = 2.0 * vec2(gl_VertexID & 1, (gl_VertexID >> 1) & 1) - 1.0;
  vec2 corner = clamp(side * radii, toMiddle - length(size), toMiddle + length(size));
  gl_Position = vec4(2.0 * (center + mat2(axis, across) * corner) / size - 1.0, 0.0, 1.0);
}

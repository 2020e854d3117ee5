#version 300 es
// Copies the blended image to the canvas, whose first row is at the bottom.
precision highp float;

uniform highp sampler2D image;
out vec4 color;

void main() {
  ivec2 pixel = ivec2(gl_FragCoord.x, float(textureSize(image, 0).y) - gl_FragCoord.y);
  color = vec4(texelFetch(image, pixel, 0).rgb, 1.0);
}

#version 300 es
// One Gaussian at one pixel, as in csrc/gaussians3d/rasterize_math.h. With PICK, its depth where it is solid.
precision highp float;
precision highp int;

in vec3 centerAndDepth;
in vec4 toSigmas;
in vec4 rgba;

#ifdef PICK
out uvec4 depth;
const float MIN_ALPHA = 0.1;
#else
out vec4 premultiplied;
const float MIN_ALPHA = 1.0 / 255.0;
#endif
const float MAX_ALPHA = 0.99;

void main() {
  vec2 sigmas = (gl_FragCoord.xy - centerAndDepth.xy) * mat2(toSigmas);
  float alpha = min(rgba.a * exp(-0.5 * dot(sigmas, sigmas)), MAX_ALPHA);
  if (alpha < MIN_ALPHA) discard;
#ifdef PICK
  depth = uvec4(floatBitsToUint(centerAndDepth.z));
#else
  premultiplied = alpha * vec4(rgba.rgb, 1.0);
#endif
}

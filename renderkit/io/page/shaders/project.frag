#version 300 es
// Decodes and projects one Gaussian for each texel: EWA projection and SH, as in csrc/gaussians3d.
precision highp float;
precision highp int;
precision highp sampler2D;

// SOG's images, and the codebooks of `scales` (r) and `sh0` (g).
uniform sampler2D meansLow, meansHigh, quats, scales, sh0, labels, codebooks;
uniform sampler2D palette;  // the SH coefficients themselves, not their indices
uniform vec3 meansMin, meansMax;
uniform int shCount;  // coefficients after the DC term

uniform mat3 rotation;  // its columns are the camera's right, down and forward
uniform vec3 position;
uniform vec2 size;  // in pixels
uniform float focal, near, far, blur;
uniform bool antialiased;

// Floats' bits, as WebGL2 need not render to floats. Both are zero for a culled Gaussian.
layout(location = 0) out uvec4 ellipse;     // the centre, and the variances along the two principal axes
layout(location = 1) out uvec4 appearance;  // the first axis' slope, depth, and RGBA as halves

const float MIN_ALPHA = 1.0 / 255.0;
const float MIN_COMPENSATION = 0.005;
const float MAX_RADIUS_SIGMAS = 3.33;
const float JACOBIAN_MARGIN = 0.15;  // of the image's size
const float MAX_FLOAT = 3e38, MAX_HALF = 65504.0;
const int PALETTE_COLUMNS = 64;

vec4 bytes(sampler2D image) { return round(255.0 * texelFetch(image, ivec2(gl_FragCoord.xy), 0)); }

vec3 lookUp(vec3 indices, int codebook) {
  return vec3(texelFetch(codebooks, ivec2(indices.x, 0), 0)[codebook],
              texelFetch(codebooks, ivec2(indices.y, 0), 0)[codebook],
              texelFetch(codebooks, ivec2(indices.z, 0), 0)[codebook]);
}

vec3 decodeMean() {
  vec3 logs = mix(meansMin, meansMax, (bytes(meansLow).rgb + 256.0 * bytes(meansHigh).rgb) / 65535.0);
  return sign(logs) * (exp(abs(logs)) - 1.0);
}

// A unit quaternion as (w, x, y, z), from its three smallest components.
vec4 decodeQuat() {
  vec4 stored = bytes(quats);
  vec3 rest = (stored.rgb / 127.5 - 1.0) * sqrt(0.5);
  float largest = sqrt(max(1.0 - dot(rest, rest), 0.0));
  if (stored.a == 252.0) return vec4(largest, rest);
  if (stored.a == 253.0) return vec4(rest.x, largest, rest.yz);
  if (stored.a == 254.0) return vec4(rest.xy, largest, rest.z);
  return vec4(rest, largest);
}

vec3 rotateBack(vec4 quat, vec3 v) { return v + 2.0 * cross(quat.yzw, cross(quat.yzw, v) - quat.x * v); }

// The view-dependent part of the colour, along a unit direction from the camera.
vec3 harmonics(vec3 direction) {
  if (shCount == 0) return vec3(0.0);
  vec4 stored = bytes(labels);
  int label = int(stored.r + 256.0 * stored.g);
  ivec2 first = ivec2(label % PALETTE_COLUMNS * shCount, label / PALETTE_COLUMNS);
#define SH(k) texelFetch(palette, first + ivec2(k - 1, 0), 0).rgb
  float x = direction.x, y = direction.y, z = direction.z, xx = x * x, yy = y * y, zz = z * z;
  vec3 sum = 0.48860251190 * (z * SH(2) - y * SH(1) - x * SH(3));
  if (shCount == 3) return sum;
  sum += 1.09254843059 * (x * y * SH(4) - y * z * SH(5) - x * z * SH(7));
  sum += 0.31539156525 * (3.0 * zz - 1.0) * SH(6) + 0.54627421530 * (xx - yy) * SH(8);
  if (shCount == 8) return sum;
  sum -= 0.59004358993 * (y * (3.0 * xx - yy) * SH(9) + x * (xx - 3.0 * yy) * SH(15));
  sum += 2.89061144264 * x * y * z * SH(10) + 1.44530572132 * z * (xx - yy) * SH(14);
  sum -= 0.45704579946 * (5.0 * zz - 1.0) * (y * SH(11) + x * SH(13));
  return sum + 0.37317633259 * z * (5.0 * zz - 3.0) * SH(12);
}

void main() {
  ellipse = uvec4(0), appearance = uvec4(0);
  vec3 offset = decodeMean() - position, point = offset * rotation;
  if (!(point.z >= near && point.z <= far)) return;
  vec2 tangent = point.xy / point.z, center = focal * tangent + 0.5 * size;

  // The 2D covariance is B Bᵀ, for B = J V R diag(s). Only the Jacobian J sees the clamped tangent.
  vec2 limit = (0.5 + JACOBIAN_MARGIN) * size / focal, clamped = clamp(tangent, -limit, limit);
  vec4 quat = decodeQuat();
  vec3 sigmas = focal / point.z * exp(lookUp(bytes(scales).rgb, 0));
  vec3 bx = sigmas * rotateBack(quat, rotation[0] - clamped.x * rotation[2]);
  vec3 by = sigmas * rotateBack(quat, rotation[1] - clamped.y * rotation[2]);
  // The determinant is the squared area between B's rows: xx yy - xy² would cancel.
  vec3 area = cross(bx, by);
  float xx = dot(bx, bx) + blur, xy = dot(bx, by), yy = dot(by, by) + blur;
  float unblurred = dot(area, area), blurred = unblurred + blur * (xx + yy - blur);
  if (!(blurred > 0.0 && blurred < MAX_FLOAT)) return;

  vec4 base = bytes(sh0);
  float opacity = base.a / 255.0;
  if (antialiased) opacity *= max(sqrt(unblurred / blurred), MIN_COMPENSATION);
  vec2 radii = MAX_RADIUS_SIGMAS * sqrt(vec2(xx, yy));
  if (opacity < MIN_ALPHA || any(greaterThan(abs(focal * tangent), 0.5 * size + radii))) return;

  // The eigenvalues and eigenvectors. The first axis is the one within 45° of x.
  float trace = xx + yy;
  vec2 anisotropy = vec2(xx - yy, 2.0 * xy) / trace;
  float spread = length(anisotropy), major = 0.5 * trace * (1.0 + spread);
  float slope = spread > 0.0 ? anisotropy.y / (spread + abs(anisotropy.x)) : 0.0;
  vec2 variances = vec2(major, blurred / major);
  if (xx < yy) variances = variances.yx, slope = -slope;

  vec3 color = 0.5 + 0.28209479177 * lookUp(base.rgb, 1) + harmonics(normalize(offset));
  color = clamp(color, 0.0, MAX_HALF);
  ellipse = floatBitsToUint(vec4(center, variances));
  appearance = uvec4(floatBitsToUint(vec2(slope, point.z)), packHalf2x16(color.rg),
                     packHalf2x16(vec2(color.b, opacity)));
}

// The sphere renderer's settings. It uses Pulsar's blending function (Lassner and Zollhöfer, 2021).
#pragma once

#include "unsorted_raster/op.h"

namespace rk::spheres {

// The `details` of the hit lists, for each pixel: the largest exponent, the sum of the weights divided by e
// to that power, the greatest distance of a hit sphere's nearest point, and the number of hits. The lists'
// depths are distances along the ray.
enum Detail { kMaxExponent, kWeightSum, kMaxFront, kNumHits, kNumDetails };

// If `Inputs::slots` is not zero (Pulsar's n_track), only the hits that a pixel lists get its gradient.
struct Settings {
  float gamma, background_depth;
  // Pulsar's outline is too small for a sphere that fills much of the view. With this, such a sphere has its
  // true outline, and a closeness of 1 within it. That suits only solid spheres, for which the closeness
  // makes no difference.
  float true_outlines;  // 0 or 1

  static int num_details(int) { return kNumDetails; }

  template <class Driver>
  struct Op;
};

}  // namespace rk::spheres

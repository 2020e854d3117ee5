// Soft spheres, as in Pulsar (Lassner and Zollhöfer, 2021).
#pragma once

#include "unsorted_raster/op.h"

namespace rk::spheres {

// A listing has these for each pixel: the largest exponent, the weights' sum over e to that, the greatest
// distance of a hit sphere's nearest point, and the number of hits. Its depths are distances along the ray.
enum Detail { kExponent, kTotal, kFurthestFront, kHits, kDetails };

// With `Inputs::slots`, only the hits that a pixel lists get its gradient.
struct Settings {
  float gamma, background_depth;
  // Pulsar's outline is too small for a sphere that fills much of the view. With this, such a sphere has its
  // true outline, and k = 1 within it. That suits only solid spheres, for which k makes no difference.
  float true_outlines;  // 0 or 1

  static int details_for(int) { return kDetails; }

  template <class Driver>
  struct Op;
};

}  // namespace rk::spheres

// Soft spheres, as in Pulsar (Lassner and Zollhöfer, 2021).
#pragma once

#include "surfaces/op.h"

namespace rk::spheres {

// A listing has these for each pixel: the largest exponent, the weights' sum over e to that, the greatest
// distance of a hit sphere's nearest point, and the number of hits. Its depths are distances along the ray.
enum Detail { kExponent, kTotal, kFurthestFront, kHits, kDetails };

// With `Inputs::slots`, only the hits that a pixel lists get its gradient.
struct Settings {
  float gamma, background_depth;

  static int details_for(int) { return kDetails; }

  template <class Driver>
  struct Op;
};

}  // namespace rk::spheres

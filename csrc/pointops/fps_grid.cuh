// Farthest point sampling (FPS) of a few large clouds by the whole GPU. fps_grid_cuda.cu has the method.
#pragma once

#include "pointops/fps_block.cuh"
#include "pointops/kdtree.cuh"

namespace rk::pointops::cuda {

// The workspace of the grid-wide sampler, and its entry point.
struct GridFps {
  static constexpr int kMaxClouds = kWarpSize;  // one to a lane

  // What a round sums up. Rounds take turns with two of these, and each clears the other's.
  struct Totals {
    int* counts;  // each cloud's settled samples, and then the nominees
    Key* keys;    // the greatest of each node above the leaves, level by level
  };

  float* dist2;         // each point's, to its nearest sample, in the trees' order
  Candidate* leaves;    // each leaf's farthest point
  Candidate* nominees;  // of one round
  Point* samples;       // each cloud's, at its rows, in the order in which they were accepted
  float* sample_dist2;  // their distances at that time
  int* num_samples;
  Totals totals[2];
  int first_key[kMaxLevel + 1], num_keys;

  GridFps(Arena& arena, const KdForest& forest);
  // Takes a built forest, and overwrites its points.
  void run(const Stream& stream, const Fps& op, const KdForest& forest) const;
};

}  // namespace rk::pointops::cuda

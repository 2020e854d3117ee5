// Fusion of depth maps into a truncated signed distance field (Curless and Levoy, 1996), and of images into
// the colours of points on its surface.
//
// The field is sparse: a list of bricks. A brick has kBrickCells³ cells, and holds all their corners, so it
// repeats the voxels that it shares with its neighbours and marching cubes needs no other brick. A voxel's
// value follows from its position alone, so the copies are equal. A thread owns its voxel or point, so no sum
// depends on timing.
#pragma once

#include "core/rays.h"
#include "core/runner.h"

namespace rk::tsdf {

constexpr int kBrickCells = 8, kBrickSide = kBrickCells + 1,
              kBrickVoxels = kBrickSide * kBrickSide * kBrickSide;

// A view's surface.
struct DepthMap {
  Cameras cameras;        // one, whose view matrix is rigid
  const float* depths;    // camera z; not positive where there is no surface to go by
  const int8_t* normals;  // (H, W, 3): in camera space, times kNormalScale
  float truncation;       // τ
};

constexpr float kNormalScale = 127.f;

// The two sides of a thin sheet would cancel in one mean, so a voxel keeps them apart, as a directional TSDF
// does. Side 0 is the surface that it first saw, and side 1 any that faces the other way.
struct alignas(8) Voxel {
  float sums[2];  // of weighted distances in units of τ, positive in front of the surface
  float weights[2];
  float free_weight;  // of the views whose surface lies over τ behind it
  int8_t normal[4];   // of side 0, in world space
};

// Adds one view to the field.
struct Integrate {
  DepthMap map;
  const int* bricks;  // (count, 3): a brick's first voxel is at this times kBrickCells voxels from the origin
  int count;
  float voxel_size;
  Voxel* voxels;  // (count, x, y, z)
};

// Adds one view's colours to the points that it sees.
struct AddColors {
  DepthMap map;
  const float *image, *points, *normals;  // (H, W, 3), (count, 3) and (count, 3)
  int count;
  float* sums;  // (count, 4): weighted colours, and the weight
};

template <class Backend>
struct Kernels {
  Device device;

  void run(const Integrate& task) const;
  void run(const AddColors& task) const;
};

}  // namespace rk::tsdf

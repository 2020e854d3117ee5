// MVP's backward pass on the GPU. A warp takes its patch through one box at a time, in any order.
#include "core/runner_cuda.cuh"
#include "core/team.cuh"
#include "mvp/merge.cuh"
#include "mvp/packet.cuh"
#include "mvp/unmarch.h"

namespace rk::mvp::cuda {
namespace {

#ifndef BWD_BLOCKS
#define BWD_BLOCKS 8
#endif
#ifndef SHARES
#define SHARES 20
#endif
// With few rays, the patch that has the most samples would set the time. So several warps share its boxes.
int shares_for(const Sight& sight) {
  constexpr int kRaysToFill = 1 << SHARES, kMostShares = 8;
  return clamp(kRaysToFill / greater(sight.rays(), 1), 1, kMostShares);
}

__device__ void add_to_pose(bool present, const Passage& passage, Pose& sum) {
  constexpr int kNumbers = sizeof(Pose) / sizeof(float);
  Quad rows[3] = {};
  if (present) passage.pose_gradient(rows);
  float values[2 * kOctet] = {};
#pragma unroll
  for (int k = 0; k < kNumbers; ++k) values[k] = rows[k / 4][k % 4];
  const float first = WarpTeam::total(values), rest = WarpTeam::total(values + kOctet);
  if (lane_index() < kNumbers)
    atomicAdd(&sum.rows[0][0] + lane_index(), lane_index() < kOctet ? first : rest);
}

__device__ void add_to_ray(const RayGradient& part, RayGradient& sum) {
  const auto add = [](const Float3& from, Float3& to) {
    atomicAdd(&to.x, from.x), atomicAdd(&to.y, from.y), atomicAdd(&to.z, from.z);
  };
  add(part.origin, sum.origin), add(part.stride, sum.stride);
}

template <class Medium>
__global__ void __launch_bounds__(kRayBlock, BWD_BLOCKS)
    undraw(const __grid_constant__ Inputs in, const __grid_constant__ Medium medium,
           const __grid_constant__ Kept kept, const Patches patches, const Gradients grad, const Sums sums) {
  __shared__ Desk desks[kPatchesInBlock];
  __shared__ Merger mergers[kPatchesInBlock];
  Desk& desk = desks[threadIdx.x / kWarp];
  Merger& merger = mergers[threadIdx.x / kWarp];
  const int patch = own_patch();
  if (patch >= patches.count()) return;
  const int index = patches.ray(patch, lane_index()), scene = patches.scene(patch, in.boxes);
  Packet packet(kept.tree, scene, ray_of(in.sight, index), desk);
  const Trail trail(packet.ray, kept, grad, index);

  Sweep sweep(kept.tree, scene);
  Window window;
  while (const int size = sweep.next(packet, desk.list, window)) {
    for (int k = blockIdx.y; k < size; k += gridDim.y) {
      const Candidate own = packet.own_steps(desk.list.items[k], window.rays);
      if (!__any_sync(kAllLanes, own.present())) continue;
      const Pose& pose = kept.tree.poses[own.box];
      Passage passage(packet.ray, pose, own.box, own.first);
      for (int step = own.first; __any_sync(kAllLanes, step <= own.last); ++step) {
        const Quad y = Axes(pose).local_point(packet.ray.at(step));
        Deposit to_template = {}, to_warp = {};
        const bool present =
            step <= own.last && is_inside(y) && passage.undo(medium, trail, step, y, to_template, to_warp);
        if (grad.templates) merger.spread(medium.templates, present, to_template, grad.templates);
        if (Medium::kWarped && grad.warps) merger.spread(medium.warps, present, to_warp, grad.warps);
      }
      if (sums.poses) add_to_pose(own.present(), passage, sums.poses[own.box]);
      if (sums.rays && own.present()) add_to_ray(passage.ray_gradient(), sums.rays[index]);
    }
  }
}

}  // namespace

void backward(const Device& device, const Inputs& in, Memory& memory, const Gradients& grad) {
  const Kept kept(memory.kept, in);
  const Sums sums(memory.scratch, in, grad);
  if (!memory.present) return;

  const Stream stream(device);
  if (sums.poses) stream.clear(sums.poses, in.boxes.total() * sizeof(Pose));
  if (sums.rays) stream.clear(sums.rays, in.sight.rays() * sizeof(RayGradient));
  const Patches patches(in.sight.canvas);
  const dim3 blocks(ceil_div(patches.count(), kPatchesInBlock), shares_for(in.sight));
  with_medium(in, [&]<class Medium>(const Medium& medium) {
    stream.launch_blocks(undraw<Medium>, blocks, kRayBlock, in, medium, kept, patches, grad, sums);
  });
  finish(CudaRunner(device), in, kept, sums, grad);
}

}  // namespace rk::mvp::cuda

// MVP's backward pass on the GPU. A warp takes its patch through one box at a time, in any order.
#include "core/runner_cuda.cuh"
#include "core/team.cuh"
#include "mvp/merge.cuh"
#include "mvp/packet.cuh"
#include "mvp/unmarch.h"

namespace rk::mvp::cuda {
namespace {

// The blocks that a multiprocessor should hold at once, which bounds the registers.
constexpr int kResident = 10;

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

template <class Medium, class Crew>
__global__ void __launch_bounds__(kRayBlock, kResident)
    undraw(const __grid_constant__ Inputs in, const __grid_constant__ Medium medium,
           const __grid_constant__ Kept kept, const Patches patches, const Gradients grad, const Sums sums) {
  __shared__ Desk desks[kWarpsInBlock];
  __shared__ Merger mergers[kWarpsInBlock];
  Desk& desk = desks[threadIdx.x / kWarp];
  Merger& merger = mergers[threadIdx.x / kWarp];
  const int patch = Crew::patch();
  if (patch >= patches.count()) return;
  const int index = patches.ray(patch, Crew::ray_in_patch()), scene = patches.scene(patch, in.boxes);
  Packet<Crew> packet(kept.tree, scene, ray_of(in.sight, index), desk);
  const Trail trail(packet.ray, kept, grad, index);

  Sweep sweep(kept.tree, scene);
  Window window;
  while (const int size = sweep.next(packet, desk.list, window)) {
    for (int k = 0; k < size; ++k) {
      const Candidate own = packet.own_steps(desk.list.items[k], window.rays);
      if (!__any_sync(kAllLanes, own.present())) continue;
      const Pose& pose = kept.tree.poses[own.box];
      Passage passage(packet.ray, pose, own.box, own.first);
      for (int step = own.first + Crew::seat(); __any_sync(kAllLanes, step <= own.last);
           step += Crew::kSize) {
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
  with_medium(in, [&]<class Medium>(const Medium& medium) {
    with_crew(in.sight, [&]<class Crew>(Crew) {
      stream.launch_blocks(undraw<Medium, Crew>, Crew::blocks(patches), kRayBlock, in, medium, kept, patches,
                           grad, sums);
    });
  });
  finish(CudaRunner(device), in, kept, sums, grad);
}

}  // namespace rk::mvp::cuda

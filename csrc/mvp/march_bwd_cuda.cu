// MVP's backward pass on the GPU. A warp takes its patch through one box at a time, in any order.
#include "core/runner_cuda.cuh"
#include "core/thread_group.cuh"
#include "mvp/interleave_bwd.h"
#include "mvp/merge.cuh"
#include "mvp/packet.cuh"

namespace rk::mvp {

using namespace cuda;

namespace {

// The blocks that a multiprocessor should hold at once, which bounds the registers.
template <class Medium>
constexpr int kResident = Medium::kUniform ? 10 : 6;

constexpr int kPoseFloats = sizeof(Pose) / sizeof(float), kRayFloats = sizeof(RayGradient) / sizeof(float);

template <class Sum>
struct Totals {
  Sum templates, warps, poses, rays;
};

template <class Sum>
__device__ void add_to_pose(bool present, const Passage& passage, const Sum& poses, size_t box) {
  Float4 rows[3] = {};
  if (present) passage.pose_gradient(rows);
  float values[2 * kSubwarpSize] = {};
#pragma unroll
  for (int k = 0; k < kPoseFloats; ++k) values[k] = rows[k / 4][k % 4];
  const float first = FullWarpGroup::reduce_scatter(values),
              rest = FullWarpGroup::reduce_scatter(values + kSubwarpSize);
  if (lane_id() < kPoseFloats)
    poses.add(box * kPoseFloats + lane_id(), lane_id() < kSubwarpSize ? first : rest);
}

template <class Sum>
__device__ void add_to_ray(const RayGradient& part, const Sum& rays, size_t ray) {
  const auto add = [&](const Float3& from, size_t at) {
    rays.add(at, from.x), rays.add(at + 1, from.y), rays.add(at + 2, from.z);
  };
  add(part.origin, ray * kRayFloats), add(part.stride, ray * kRayFloats + 3);
}

template <class Medium, class Crew, class Sum>
__global__ void __launch_bounds__(kRayBlock, kResident<Medium>)
    undraw(const __grid_constant__ Inputs in, const __grid_constant__ Medium medium,
           const __grid_constant__ SavedForBackward kept, const Patches patches, const Gradients grad,
           const Totals<Sum> to) {
  __shared__ Desk desks[kWarpsInBlock];
  __shared__ Merger mergers[kWarpsInBlock];
  Desk& desk = desks[threadIdx.x / kWarpSize];
  Merger& merger = mergers[threadIdx.x / kWarpSize];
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
      if (!__any_sync(kFullMask, own.present())) continue;
      const Pose& pose = kept.tree.poses[own.box];
      Passage passage(packet.ray, pose, own.box, own.first);
      const auto& material = medium.of(own.box);
      const int stride = medium.stride(own.box);
      typename Medium::Foreground foreground(in, packet.ray, own.present() ? index : -1);
      for (int step = align_step(own.first, stride) + Crew::seat() * stride;
           __any_sync(kFullMask, step <= own.last); step += Crew::kSize * stride) {
        const Float4 y = Axes(pose).local_point(packet.ray.at(step));
        Deposit to_template = {}, to_warp = {};
        const bool present = step <= own.last && is_inside(y) &&
                             passage.undo(material, foreground, trail, step, y, to_template, to_warp);
        if (to.templates) merger.spread(material.templates, present, to_template, to.templates);
        if (material.warped && to.warps) merger.spread(material.warps, present, to_warp, to.warps);
      }
      if (to.poses) add_to_pose(own.present(), passage, to.poses, own.box);
      if (to.rays && own.present()) add_to_ray(passage.ray_gradient(), to.rays, index);
    }
  }
}

}  // namespace

template <>
void Kernels<Cuda>::backward(const Inputs& in, OpMemory& memory, const Gradients& grad) const {
  const SavedForBackward kept(memory.saved, in);
  const Sums sums(memory.scratch, in, grad);

  const AccumulatorArray templates(grad.templates, grad.templates ? in.boxes.template_values() : 0),
      warps(grad.warps, grad.warps ? in.boxes.warp_values() : 0),
      poses(sums.poses, grad.positions ? in.boxes.total() : 0),
      rays(sums.rays, grad.reach_rays() ? in.sight.rays() : 0);
  void* scratch = memory.scratch.allocate<char>(
      accumulator_bytes(device, templates.size + warps.size + poses.size + rays.size));
  splat_backward<Cuda>(device, in, memory, kept, sums, grad);
  if (!memory.allocated) return;

  const Stream stream(device);
  poses.clear(stream), rays.clear(stream);
  const Patches patches(in.sight.dims);
  const auto add_to = [&]<class Sum>(Sum first, auto... others) {
    with_medium(in, [&]<class Medium>(const Medium& medium) {
      with_crew(in.sight, [&]<class Crew>(Crew) {
        stream.launch_blocks(undraw<Medium, Crew, Sum>, Crew::blocks(patches), kRayBlock, in, medium, kept,
                             patches, grad, Totals<Sum>{first, others...});
      });
    });
  };
  if (templates.size || warps.size || poses.size || rays.size)
    with_accumulators(device, scratch, add_to, templates, warps, poses, rays);
  finish(CudaRunner(device), in, kept, sums, grad);
}

}  // namespace rk::mvp

// MVP's backward pass on the GPU. A warp takes its packet through one primitive at a time, in any order. So
// the warps that share an overloaded packet each take a slice of the primitives.
#include "core/runner_cuda.cuh"
#include "core/thread_group.cuh"
#include "mvp/interleave_bwd.cuh"
#include "mvp/voxel_scatter.cuh"

namespace rk::mvp {

using namespace cuda;

namespace {

// The blocks that a multiprocessor should hold at once, which bounds the registers.
template <class Medium>
constexpr int kMinBlocksPerSm = Medium::kUniform ? 10 : 6;

constexpr int kPoseFloats = sizeof(Pose) / sizeof(float), kRayFloats = sizeof(RayGradient) / sizeof(float);

template <class Accumulator>
struct Accumulators {
  Accumulator templates, warps, poses, rays;
};

template <class Accumulator>
__device__ void add_pose_grad(bool active, const RayPrimitiveGrad& pair, const Accumulator& poses,
                              size_t primitive) {
  Float4 rows[3] = {};
  if (active) pair.pose_gradient(rows);
  float values[2 * kSubwarpSize] = {};
#pragma unroll
  for (int k = 0; k < kPoseFloats; ++k) values[k] = rows[k / 4][k % 4];
  const float first = FullWarpGroup::reduce_scatter(values),
              rest = FullWarpGroup::reduce_scatter(values + kSubwarpSize);
  if (lane_id() < kPoseFloats)
    poses.add(primitive * kPoseFloats + lane_id(), lane_id() < kSubwarpSize ? first : rest);
}

template <class Accumulator>
__device__ void add_ray_grad(const RayGradient& term, const Accumulator& rays, size_t ray) {
  const auto add = [&](const Float3& value, size_t index) {
    rays.add(index, value.x), rays.add(index + 1, value.y), rays.add(index + 2, value.z);
  };
  add(term.origin, ray * kRayFloats), add(term.delta, ray * kRayFloats + 3);
}

template <class Medium, class Lanes, class Accumulator>
__global__ void __launch_bounds__(kMarchBlockSize, kMinBlocksPerSm<Medium>)
    march_bwd_kernel(const __grid_constant__ Inputs in, const __grid_constant__ Medium medium,
                     const __grid_constant__ SavedForBackward saved, const RayPatches patches,
                     const OverloadedPackets overloaded, const Gradients grad,
                     const Accumulators<Accumulator> accumulators) {
  __shared__ SharedStorage block_storage[kWarpsPerBlock];
  __shared__ VoxelScatter scatters[kWarpsPerBlock];
  SharedStorage& storage = block_storage[threadIdx.x / kWarpSize];
  VoxelScatter& scatter = scatters[threadIdx.x / kWarpSize];
  PacketPart share = {warp_index() - overloaded.helpers(), 0, 1};
  if (share.packet < 0) share = overloaded.helper_part(OverloadedPackets::kMaxParts);
  if (share.packet < 0 || share.packet >= overloaded.packets()) return;
  const bool is_left_to_helpers = share.parts == 1 && overloaded.is_left_to_helpers(share.packet);
  const Lanes lanes = {};
  const int patch = lanes.patch(share.packet), index = patches.ray(patch, lanes.ray_in_patch(share.packet)),
            scene = patches.scene(patch, in.primitives);
  Packet<Lanes, Search::kBvhSlice> packet(saved.bvh, scene, Traversal(saved.bvh, scene),
                                          generate_ray(in.ray_source, index), lanes, storage,
                                          {share.part, share.parts});
  const RayOutputGrad output_grad(packet.ray, saved, grad, index);
  if (is_left_to_helpers) return;  // only now, so that no load waits for the flag

  Window window;
  while (const int size = packet.next_window(window)) {
    for (int k = 0; k < size; ++k) {
      const Candidate own = packet.intersect_own_ray(storage.list.entries[k], window.rays);
      if (!__any_sync(kFullMask, own.valid())) continue;
      const Pose& pose = saved.bvh.poses[own.primitive];
      RayPrimitiveGrad pair(packet.ray, pose, own.primitive, own.first);
      const auto& payload = medium.payload(own.primitive);
      const int stride = medium.stride(own.primitive);
      typename Medium::Foreground foreground(in, packet.ray, own.valid() ? index : -1);
      for (int step = align_step(own.first, stride) + lanes.sublane() * stride;
           __any_sync(kFullMask, step <= own.last); step += lanes.size * stride) {
        const Float4 y = LocalTransform(pose).local_point(packet.ray.at(step));
        VoxelGrad grad_template = {}, grad_warp = {};
        const bool active =
            step <= own.last && is_inside(y) &&
            pair.backward_sample(payload, foreground, output_grad, step, y, grad_template, grad_warp);
        if (accumulators.templates)
          scatter.add(payload.templates, active, grad_template, accumulators.templates);
        if (payload.warped && accumulators.warps)
          scatter.add(payload.warps, active, grad_warp, accumulators.warps);
      }
      if (accumulators.poses) add_pose_grad(own.valid(), pair, accumulators.poses, own.primitive);
      if (accumulators.rays && own.valid()) add_ray_grad(pair.ray_gradient(), accumulators.rays, index);
    }
  }
}

}  // namespace

template <>
void Kernels<Cuda>::backward(const Inputs& in, OpMemory& memory, const Gradients& grad) const {
  const SavedForBackward saved(memory.saved, in);
  const OverloadedPackets overloaded(memory.saved, in.ray_source);
  const GradSums sums(memory.scratch, in, grad);

  const AccumulatorArray templates(grad.templates, grad.templates ? in.primitives.template_values() : 0),
      warps(grad.warps, grad.warps ? in.primitives.warp_values() : 0),
      poses(sums.poses, grad.positions ? in.primitives.total() : 0),
      rays(sums.rays, grad.needs_ray_grads() ? in.ray_source.num_rays() : 0);
  void* scratch = memory.scratch.allocate<char>(
      accumulator_bytes(device, templates.size + warps.size + poses.size + rays.size));
  splat_backward(device, in, memory, saved, overloaded, sums, grad);
  if (!memory.allocated) return;

  const Stream stream(device);
  poses.clear(stream), rays.clear(stream);
  const RayPatches patches(in.ray_source.dims);
  const auto launch = [&]<class Accumulator>(Accumulator first, auto... others) {
    with_medium(in, [&]<class Medium>(const Medium& medium) {
      with_ray_lanes(in.ray_source, [&]<class Lanes>(Lanes) {
        stream.launch_blocks(march_bwd_kernel<Medium, Lanes, Accumulator>,
                             blocks_for_warps(overloaded.helpers() + overloaded.packets()), kMarchBlockSize,
                             in, medium, saved, patches, overloaded, grad,
                             Accumulators<Accumulator>{first, others...});
      });
    });
  };
  if (templates.size || warps.size || poses.size || rays.size)
    with_accumulators(device, scratch, launch, templates, warps, poses, rays);
  write_input_grads(CudaRunner(device), in, saved, sums, grad);
}

}  // namespace rk::mvp

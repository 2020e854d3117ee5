// The backward pass of interleaved splats on the GPU. A lane marches a ray, and adds atomically.
#include "core/accumulate.cuh"
#include "mvp/interleave_bwd.cuh"
#include "mvp/march.cuh"

namespace rk::mvp {

using namespace cuda;
using gaussians3d::kSplatSize;

namespace {

// This lane's ray, or -1. A helper warp has a few rays of an overloaded packet, and any other the rest of a
// patch.
__device__ int own_ray(const RaySource& ray_source, const RayPatches& patches,
                       const OverloadedPackets& overloaded) {
  const int packets_per_patch = lanes_per_ray(ray_source), rays_per_packet = kWarpSize / packets_per_patch;
  if (const int patch = warp_index() - overloaded.helpers(); patch >= 0) {
    const int packet = patch * packets_per_patch + lane_id() / rays_per_packet;
    return patch >= patches.count() || overloaded.is_left_to_helpers(packet) ? -1
                                                                             : patches.ray(patch, lane_id());
  }
  const auto [packet, part, parts] = overloaded.helper_part(rays_per_packet);
  const int rays = rays_per_packet / parts;
  if (packet < 0 || lane_id() >= rays) return -1;
  return patches.ray(packet / packets_per_patch,
                     packet % packets_per_patch * rays_per_packet + part * rays + lane_id());
}

template <class Accumulator>
__global__ void __launch_bounds__(kMarchBlockSize)
    splat_backward_kernel(const __grid_constant__ Inputs in, const __grid_constant__ MixedMedium medium,
                          const __grid_constant__ SavedForBackward saved, const RayPatches patches,
                          const OverloadedPackets overloaded, const Gradients grad, Vec2<float>* grad_depths,
                          const Accumulator splats, const Accumulator colors) {
  __shared__ SharedStorage block_storage[kWarpsPerBlock];
  SharedStorage& storage = block_storage[threadIdx.x / kWarpSize];
  const int index = own_ray(in.ray_source, patches, overloaded);
  if (!warp_ballot(index >= 0)) return;
  Packet<FixedLanes<1>, Search::kBvhOrScan> packet(saved.bvh, 0, Traversal(saved.bvh, 0),
                                                   generate_ray(in.ray_source, index), {}, storage);
  SplatBackward backward(in, packet.ray, saved, grad, index);

  const auto emit = [&](const SplatFragment& fragment, const SplatGradient& term) {
    const gaussians3d::Splat& splat = term.splat;
    const size_t splat_id = fragment.splat_id;
    splats.add(splat_id * kSplatSize, float4{splat.x, splat.y, splat.a, splat.b});
    splats.add(splat_id * kSplatSize + 4, float4{splat.c, splat.log_opacity, splat.depth, 0.f});
    colors.add(3 * splat_id, term.color.x), colors.add(3 * splat_id + 1, term.color.y);
    colors.add(3 * splat_id + 2, term.color.z);
  };
  march(medium, saved.bvh, packet, storage, [&](bool inside, Float4 y, int primitive, int step) {
    if (!inside) return;
    const Sample sample = medium.payload(primitive).sample(primitive, y);
    if (sample.valid() && backward.add_sample(sample, step, emit)) packet.ray.end = 0;
  });
  const Vec2<float> ray_grad_depths = backward.finish(emit);
  if (grad_depths && index >= 0) grad_depths[index] = ray_grad_depths;
}

}  // namespace

void splat_backward(const Device& device, const Inputs& in, OpMemory& memory, const SavedForBackward& saved,
                    const OverloadedPackets& overloaded, const GradSums& sums, const Gradients& grad) {
  if (!grad.splats) return;
  const size_t num_splats = in.splats.grid.primitives();
  const AccumulatorArray splats(grad.splats, num_splats), colors(grad.splat_colors, 3 * num_splats);
  void* scratch = memory.scratch.allocate<char>(accumulator_bytes(device, splats.size + colors.size));
  if (!memory.allocated) return;

  const Stream stream(device);
  const RayPatches patches(in.ray_source.dims);
  const auto launch = [&]<class Accumulator>(Accumulator grad_splats, Accumulator grad_colors) {
    stream.launch_blocks(splat_backward_kernel<Accumulator>,
                         blocks_for_warps(overloaded.helpers() + patches.count()), kMarchBlockSize, in,
                         MixedMedium(in), saved, patches, overloaded, grad, sums.depths, grad_splats,
                         grad_colors);
  };
  with_accumulators(device, scratch, launch, splats, colors);
}

}  // namespace rk::mvp

// The gradient of interleaved splats on the GPU. A lane marches a ray, and adds to its splats atomically.
#include "core/accumulate.cuh"
#include "mvp/interleave_bwd.h"
#include "mvp/march.cuh"

namespace rk::mvp {

using namespace cuda;
using gaussians3d::kSplatSize;

namespace {

template <class Sum>
__global__ void __launch_bounds__(kRayBlock)
    splat_backward_rays(const __grid_constant__ Inputs in, const __grid_constant__ MixedMedium medium,
                        const __grid_constant__ SavedForBackward kept, const Patches patches,
                        const Gradients grad, Vec2<float>* grad_depths, const Sum splats, const Sum colors) {
  using Lanes = Crew<1>;
  __shared__ Desk desks[kWarpsInBlock];
  Desk& desk = desks[threadIdx.x / kWarpSize];
  if (Lanes::patch() >= patches.count()) return;
  const int index = patches.ray(Lanes::patch(), Lanes::ray_in_patch());
  Packet<Lanes> packet(kept.tree, 0, ray_of(in.sight, index), desk);
  SplatBackward backward(in, packet.ray, kept, grad, index);

  const auto emit = [&](const SplatFragment& fragment, const SplatGradient& term) {
    const gaussians3d::Splat& splat = term.splat;
    const size_t item = fragment.item;
    splats.add(item * kSplatSize, float4{splat.x, splat.y, splat.a, splat.b});
    splats.add(item * kSplatSize + 4, float4{splat.c, splat.log_opacity, splat.depth, 0.f});
    colors.add(3 * item, term.color.x), colors.add(3 * item + 1, term.color.y);
    colors.add(3 * item + 2, term.color.z);
  };
  march(medium, kept.tree, 0, packet, desk, [&](bool inside, Float4 y, int box, int step) {
    if (!inside) return;
    const Sample sample = medium.of(box).at(box, y);
    if (sample.usable() && backward.take(sample, step, emit)) packet.ray.end = 0;
  });
  const Vec2<float> of_depths = backward.finish(emit);
  if (grad_depths && index >= 0) grad_depths[index] = of_depths;
}

}  // namespace

template <>
void splat_backward<Cuda>(const Device& device, const Inputs& in, OpMemory& memory,
                          const SavedForBackward& kept, const Sums& sums, const Gradients& grad) {
  if (!grad.splats) return;
  const size_t items = in.splats.grid.primitives();
  const AccumulatorArray splats(grad.splats, items), colors(grad.splat_colors, 3 * items);
  void* scratch = memory.scratch.allocate<char>(accumulator_bytes(device, splats.size + colors.size));
  if (!memory.allocated) return;

  const Stream stream(device);
  const Patches patches(in.sight.dims);
  const auto add_to = [&]<class Sum>(Sum to_splats, Sum to_colors) {
    stream.launch_blocks(splat_backward_rays<Sum>, Crew<1>::blocks(patches), kRayBlock, in, MixedMedium(in),
                         kept, patches, grad, sums.depths, to_splats, to_colors);
  };
  with_accumulators(device, scratch, add_to, splats, colors);
}

}  // namespace rk::mvp

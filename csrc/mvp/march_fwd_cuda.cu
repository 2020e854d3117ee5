// MVP's forward pass on the GPU: the BVH build, then ray marching with a warp for each patch.
#include "core/radix_sort.cuh"
#include "core/runner_cuda.cuh"
#include "mvp/bvh_build.h"
#include "mvp/march.cuh"
#include "mvp/march_fwd.h"

namespace rk::mvp {

using namespace cuda;

namespace {

// The blocks that a multiprocessor should hold at once, which bounds the registers.
template <class Medium>
constexpr int kMinBlocksPerSm = Medium::kUniform ? 16 : 8;

__global__ void __launch_bounds__(kBlockSize)
    compute_hilbert_keys(const HilbertKeys keys, int count, RadixDigits digits, uint32_t* result,
                         LookbackState* lookback) {
  __shared__ DigitHistogram histogram;
  histogram.clear();
  if (thread_index() < count) histogram.add(digits, result[thread_index()] = keys.key(int(thread_index())));
  histogram.flush(lookback);
}

// Evaluates each lane's sample. Every lane of a ray then adds all the ray's samples, in order, so the sums
// are those that a single lane would get.
template <class Lanes, class Medium>
__device__ void accumulate_samples(const Medium& medium, bool inside, Float4 y, int primitive, int step,
                                   typename Medium::Foreground& foreground, RayIntegrator& integrator,
                                   Ray& ray, RayTermination* terminations, int index) {
  Float4 rgb_step = {};
  float opacity = 0.f;
  if (inside) {
    const Sample sample = medium.payload(primitive).sample(primitive, y);
    if (sample.valid()) rgb_step = foreground.over(sample.rgb_step(step), step), opacity = sample.alpha;
  }
#pragma unroll
  for (int source = 0; source < Lanes::kSize; ++source) {
    const Float4 lane_rgb_step = generate_float4([&](int k) { return Lanes::shuffle(source, rgb_step[k]); });
    const float lane_opacity = Lanes::shuffle(source, opacity);
    RayTermination* const own_terminations = source == Lanes::sublane() ? terminations : nullptr;
    if (ray.end &&
        integrator.add_sample(lane_rgb_step, lane_opacity, primitive, step, own_terminations, index))
      ray.end = 0;
  }
}

template <class Medium, class Lanes>
__global__ void __launch_bounds__(kMarchBlockSize, kMinBlocksPerSm<Medium>)
    march_fwd_kernel(const __grid_constant__ Inputs in, const __grid_constant__ Medium medium,
                     const __grid_constant__ SavedForBackward saved, const RayPatches patches,
                     const Outputs out) {
  __shared__ SharedStorage block_storage[kWarpsPerBlock];
  SharedStorage& storage = block_storage[threadIdx.x / kWarpSize];
  if (Lanes::patch() >= patches.count()) return;
  const int index = patches.ray(Lanes::patch(), Lanes::ray_in_patch()),
            scene = patches.scene(Lanes::patch(), in.primitives);
  Packet<Lanes> packet(saved.bvh, scene, generate_ray(in.ray_source, index), storage);
  Ray& ray = packet.ray;
  RayIntegrator integrator;
  typename Medium::Foreground foreground(in, ray, index);
  march(medium, saved.bvh, scene, packet, storage, [&](bool inside, Float4 y, int primitive, int step) {
    accumulate_samples<Lanes>(medium, inside, y, primitive, step, foreground, integrator, ray,
                              saved.terminations, index);
  });
  if (index >= 0 && Lanes::sublane() == 0) integrator.write(ray, out, saved, index);
}

}  // namespace

template <>
void Kernels<Cuda>::forward(const Inputs& in, OpMemory& memory, const Outputs& out) const {
  const SavedForBackward saved(memory.saved, in);
  const int count = in.primitives.total();
  const HilbertKeys keys(memory.scratch, in.primitives);
  const CudaRadixSort sort(memory.scratch, count, 0, keys.bits(),
                           {memory.scratch.allocate<uint32_t>(count), saved.bvh.order});
  if (!memory.allocated) return;

  const Stream stream(device);
  const CudaRunner runner(device);
  if (count) {
    sort.clear(stream);
    keys.estimate_bounds(runner);
    stream.launch(compute_hilbert_keys, count, keys, count, sort.digits, sort.input().keys, sort.lookback);
    sort.run(stream, true);
  }
  build_bvh(runner, saved.bvh, in.primitives);
  const RayPatches patches(in.ray_source.dims);
  with_medium(in, [&]<class Medium>(const Medium& medium) {
    with_ray_lanes(in.ray_source, [&]<class Lanes>(Lanes) {
      stream.launch_blocks(march_fwd_kernel<Medium, Lanes>, Lanes::blocks(patches), kMarchBlockSize, in,
                           medium, saved, patches, out);
    });
  });
}

}  // namespace rk::mvp

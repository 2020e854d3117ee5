// MVP's forward pass on the GPU: the BVH build, then ray marching with a warp for each packet. A second
// kernel finishes the overloaded packets, with more lanes for each ray.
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

// Marches a packet into its rays' integrators, and returns whether it has paused. Each lane evaluates a
// sample. Every lane of a ray then adds all the ray's samples, in order, so the sums are those that a single
// lane would get.
template <class Medium, class Lanes, Search kSearch>
__device__ bool integrate(const Inputs& in, const Medium& medium, const SavedForBackward& saved,
                          Packet<Lanes, kSearch>& packet, SharedStorage& storage, RayIntegrator& integrator,
                          int index) {
  Ray& ray = packet.ray;
  const Lanes lanes = packet.lanes;
  typename Medium::Foreground foreground(in, ray, index);
  const auto accumulate = [&](bool inside, Float4 y, int primitive, int step) {
    Float4 rgb_step = {};
    float opacity = 0.f;
    if (inside) {
      const Sample sample = medium.payload(primitive).sample(primitive, y);
      if (sample.valid()) rgb_step = foreground.over(sample.rgb_step(step), step), opacity = sample.alpha;
    }
    lanes.for_each_sublane(inside, [&](int source) {
      const Float4 lane_rgb_step = generate_float4([&](int k) { return lanes.shuffle(source, rgb_step[k]); });
      const float lane_opacity = lanes.shuffle(source, opacity);
      RayTermination* const terminations = source == lanes.sublane() ? saved.terminations : nullptr;
      if (ray.end && integrator.add_sample(lane_rgb_step, lane_opacity, primitive, step, terminations, index))
        ray.end = 0;
    });
  };
  return march(medium, saved.bvh, packet, storage, accumulate);
}

template <class Medium, class Lanes>
__global__ void __launch_bounds__(kMarchBlockSize, kMinBlocksPerSm<Medium>)
    march_fwd_kernel(const __grid_constant__ Inputs in, const __grid_constant__ Medium medium,
                     const __grid_constant__ SavedForBackward saved, const RayPatches patches,
                     const OverloadedPackets overloaded, Traversal* paused_traversals, const Outputs out) {
  __shared__ SharedStorage block_storage[kWarpsPerBlock];
  SharedStorage& storage = block_storage[threadIdx.x / kWarpSize];
  if (warp_index() >= overloaded.packets()) return;
  const Lanes lanes = {};
  const int patch = lanes.patch(warp_index()), index = patches.ray(patch, lanes.ray_in_patch(warp_index())),
            scene = patches.scene(patch, in.primitives);
  Packet<Lanes, Search::kBvh> packet(saved.bvh, scene, Traversal(saved.bvh, scene),
                                     generate_ray(in.ray_source, index), lanes, storage);
  RayIntegrator integrator;
  const bool paused = integrate(in, medium, saved, packet, storage, integrator, index);
  overloaded.mark(warp_index(), paused);
  if (paused && lane_id() == 0) paused_traversals[warp_index()] = storage.traversal;
  if (index >= 0 && lanes.sublane() == 0)
    paused ? integrator.pause(out, index) : integrator.write(packet.ray, out, saved, index);
}

// Finishes the paused packets. A part has some of a packet's rays, whose narrower beam also meets fewer
// primitives.
template <class Medium>
__global__ void __launch_bounds__(kMarchBlockSize, kMinBlocksPerSm<Medium>)
    resume_fwd_kernel(const __grid_constant__ Inputs in, const __grid_constant__ Medium medium,
                      const __grid_constant__ SavedForBackward saved, const RayPatches patches,
                      const OverloadedPackets overloaded, const Traversal* paused_traversals,
                      const Outputs out) {
  __shared__ SharedStorage block_storage[kWarpsPerBlock];
  SharedStorage& storage = block_storage[threadIdx.x / kWarpSize];
  const RayLanes<int> paused_lanes = {lanes_per_ray(in.ray_source)};
  overloaded.for_each_part(kWarpSize / paused_lanes.size, [&](const PacketPart& own) {
    const RayLanes<int> lanes = {paused_lanes.size * own.parts};
    const int patch = paused_lanes.patch(own.packet);
    const int ray_in_patch = lanes.ray_in_patch(own.packet % paused_lanes.size * own.parts + own.part);
    const int index = patches.ray(patch, ray_in_patch);
    Traversal traversal = paused_traversals[own.packet];
    traversal.convert_rays([&](unsigned rays) {
      return warp_ballot(lanes.sublane() == 0 && rays >> (ray_in_patch * paused_lanes.size % kWarpSize) & 1);
    });
    Packet<RayLanes<int>, Search::kBvhOrScan> packet(saved.bvh, patches.scene(patch, in.primitives),
                                                     traversal, generate_ray(in.ray_source, index), lanes,
                                                     storage);
    RayIntegrator integrator;
    if (index >= 0) integrator.resume(packet.ray, out, index);
    integrate(in, medium, saved, packet, storage, integrator, index);
    __syncwarp();  // the sums have been read
    if (index >= 0 && lanes.sublane() == 0) integrator.write(packet.ray, out, saved, index);
  });
}

}  // namespace

template <>
void Kernels<Cuda>::forward(const Inputs& in, OpMemory& memory, const Outputs& out) const {
  const SavedForBackward saved(memory.saved, in);
  const OverloadedPackets overloaded(memory.saved, in.ray_source);
  Traversal* const paused_traversals = memory.scratch.allocate<Traversal>(overloaded.packets());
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
  overloaded.clear(stream);
  with_medium(in, [&]<class Medium>(const Medium& medium) {
    with_ray_lanes(in.ray_source, [&]<class Lanes>(Lanes) {
      stream.launch_blocks(march_fwd_kernel<Medium, Lanes>, blocks_for_warps(overloaded.packets()),
                           kMarchBlockSize, in, medium, saved, patches, overloaded, paused_traversals, out);
    });
    stream.launch_blocks(resume_fwd_kernel<Medium>, blocks_for_warps(overloaded.helpers()), kMarchBlockSize,
                         in, medium, saved, patches, overloaded, paused_traversals, out);
  });
}

}  // namespace rk::mvp

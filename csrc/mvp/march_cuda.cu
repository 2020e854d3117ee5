// MVP's forward pass on the GPU.
#include "core/radix_sort.cuh"
#include "core/runner_cuda.cuh"
#include "mvp/bvh_build.h"
#include "mvp/march.cuh"
#include "mvp/march.h"

namespace rk::mvp {

using namespace cuda;

namespace {

// The blocks that a multiprocessor should hold at once, which bounds the registers.
template <class Medium>
constexpr int kResident = Medium::kUniform ? 16 : 8;

__global__ void __launch_bounds__(kBlockSize)
    key_boxes(const Keys keys, int count, RadixDigits digits, uint32_t* result, LookbackState* lookback) {
  __shared__ DigitHistogram histogram;
  histogram.clear();
  if (thread_index() < count) histogram.add(digits, result[thread_index()] = keys.of(int(thread_index())));
  histogram.flush(lookback);
}

// Every lane of a crew adds all its samples, in their order. So the sums are those that one lane would get.
template <class Crew, class Medium>
__device__ void take(const Medium& medium, bool met, Float4 y, int box, int step,
                     typename Medium::Foreground& foreground, Pixel& pixel, Ray& ray, Ending* endings,
                     int index) {
  Float4 shade = {};
  float opacity = 0.f;
  if (met) {
    const Sample sample = medium.of(box).at(box, y);
    if (sample.usable()) shade = foreground.over(sample.shade(step), step), opacity = sample.alpha;
  }
#pragma unroll
  for (int seat = 0; seat < Crew::kSize; ++seat) {
    const Float4 its_shade = generate_float4([&](int k) { return Crew::from(seat, shade[k]); });
    const float its_opacity = Crew::from(seat, opacity);
    Ending* const if_own = seat == Crew::seat() ? endings : nullptr;
    if (ray.end && pixel.take(its_shade, its_opacity, box, step, if_own, index)) ray.end = 0;
  }
}

template <class Medium, class Crew>
__global__ void __launch_bounds__(kRayBlock, kResident<Medium>)
    draw(const __grid_constant__ Inputs in, const __grid_constant__ Medium medium,
         const __grid_constant__ SavedForBackward kept, const Patches patches, const Outputs out) {
  __shared__ Desk desks[kWarpsInBlock];
  Desk& desk = desks[threadIdx.x / kWarpSize];
  if (Crew::patch() >= patches.count()) return;
  const int index = patches.ray(Crew::patch(), Crew::ray_in_patch()),
            scene = patches.scene(Crew::patch(), in.boxes);
  Packet<Crew> packet(kept.tree, scene, ray_of(in.sight, index), desk);
  Ray& ray = packet.ray;
  Pixel pixel;
  typename Medium::Foreground foreground(in, ray, index);
  march(medium, kept.tree, scene, packet, desk, [&](bool inside, Float4 y, int box, int step) {
    take<Crew>(medium, inside, y, box, step, foreground, pixel, ray, kept.endings, index);
  });
  if (index >= 0 && Crew::seat() == 0) pixel.write(ray, out, kept, index);
}

}  // namespace

template <>
void Kernels<Cuda>::forward(const Inputs& in, OpMemory& memory, const Outputs& out) const {
  const SavedForBackward kept(memory.saved, in);
  const int boxes = in.boxes.total();
  const Keys keys(memory.scratch, in.boxes);
  const CudaRadixSort sort(memory.scratch, boxes, 0, keys.bits(),
                           {memory.scratch.allocate<uint32_t>(boxes), kept.tree.order});
  if (!memory.allocated) return;

  const Stream stream(device);
  const CudaRunner runner(device);
  if (boxes) {
    sort.clear(stream);
    keys.survey(runner);
    stream.launch(key_boxes, boxes, keys, boxes, sort.digits, sort.input().keys, sort.lookback);
    sort.run(stream, true);
  }
  bound_levels(runner, kept.tree, in.boxes);
  const Patches patches(in.sight.dims);
  with_medium(in, [&]<class Medium>(const Medium& medium) {
    with_crew(in.sight, [&]<class Crew>(Crew) {
      stream.launch_blocks(draw<Medium, Crew>, Crew::blocks(patches), kRayBlock, in, medium, kept, patches,
                           out);
    });
  });
}

}  // namespace rk::mvp

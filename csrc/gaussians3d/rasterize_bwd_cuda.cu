// The backward rasteriser of 3D Gaussians on CUDA (gsplat: the backward rasterizer of rasterize_to_pixels).
//
// A warp traverses its patch's list back to front, in rounds of 16 splats with two phases. First each lane
// undoes the compositing of those splats in its own pixels, and writes each pixel's gradient terms to a table
// in shared memory. Then the table is read transposed: two lanes take each splat, and sum its terms over
// their rows of the patch. A warp reduction for each splat instead would take more instructions than all the
// rest.
#include "core/accumulate.cuh"
#include "gaussians3d/patch.cuh"

namespace rk::gaussians3d {

using namespace cuda;

namespace {

constexpr int kBackwardWarps = 2;
constexpr int kLanesPerSplat = 2, kSplatsPerRound = kWarpSize / kLanesPerSplat,
              kRowsPerLane = kPatchSize / kLanesPerSplat;
constexpr int kPixelsPerPart = kRowsPerLane * kPatchSize;

struct alignas(16) PixelGradPair {
  PixelGrad<float> pixels[kPixelsPerLane];
};

template <int C>
struct alignas(16) GradOutput {
  float values[C + 1];
};

// A warp's shared memory. A part is the upper or the lower half of the patch. In the first phase a lane's
// pixels lie in part lane / kSplatsPerRound, and in the second it sums part lane % kLanesPerSplat. The
// padding columns avoid bank conflicts in the second phase.
template <int C>
struct SharedStorage {
  PixelGradPair pixel_grads[kWarpSize][kSplatsPerRound + 1];  // by the lane that reads them
  GradOutput<C> grad_output[kLanesPerSplat][kPixelsPerPart + 1];
  StagedSplat<C> staged_splats[kWarpSize];
  PatchIterator<-1>::Queue queue;
};

template <int Count>
__device__ void reduce_parts(float (&sums)[Count]) {
#pragma unroll
  for (int stride = 1; stride < kLanesPerSplat; stride *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kFullMask, sum, stride);
  }
}

// Accumulates `sums` with a splat's lanes interleaved, so that each instruction adds to neighbouring floats.
template <int Count, class Accumulator>
__device__ void add_interleaved(const Accumulator& to, size_t at, const float (&sums)[Count], int count,
                                int part) {
#pragma unroll
  for (int first = 0; first < Count; first += kLanesPerSplat) {
    float lane_value = sums[first];
#pragma unroll
    for (int k = 1; k < kLanesPerSplat && first + k < Count; ++k)
      lane_value = part == k ? sums[first + k] : lane_value;
    if (first + part < count && lane_value != 0.f) to.add(at + first + part, lane_value);
  }
}

// The second phase: one splat's moments and the gradient of its values, summed over the patch.
template <int C>
struct SplatSums {
  float moments[kMoments] = {}, values[C + 1] = {};

  __device__ SplatSums(const SharedStorage<C>& storage, int part) {
#pragma unroll
    for (int row = 0; row < kRowsPerLane; ++row) {
      float one = 0.f, x = 0.f, xx = 0.f;
#pragma unroll
      for (int pair = 0; pair < kLanesPerRow; ++pair) {
        const PixelGradPair pixel_grads = storage.pixel_grads[lane_id()][row * kLanesPerRow + pair];
#pragma unroll
        for (int p = 0; p < kPixelsPerLane; ++p) {
          const int column = pair * kPixelsPerLane + p;
          const auto [h, weight] = pixel_grads.pixels[p];
          const float offset = kFirstOffset + column;
          one += h, x += h * offset, xx += h * (offset * offset);
          const GradOutput<C> grad_output = storage.grad_output[part][row * kPatchSize + column];
#pragma unroll
          for (int k = 0; k <= C; ++k) values[k] += weight * grad_output.values[k];
        }
      }
      const float y = kFirstOffset + part * kRowsPerLane + row;
      moments[kOne] += one, moments[kX] += x, moments[kXX] += xx;
      moments[kY] += one * y, moments[kXY] += x * y, moments[kYY] += one * (y * y);
    }
    reduce_parts(moments), reduce_parts(values);
  }
};

template <int C, class Accumulator>
__device__ void accumulate_absgrad(const SharedStorage<C>& storage, const LocalConic& local_conic, int part,
                                   int primitive, const Accumulator& absgrad) {
  float sums[2] = {};
#pragma unroll 4
  for (int pair = 0; pair < kSplatsPerRound; ++pair) {
    const PixelGradPair pixel_grads = storage.pixel_grads[lane_id()][pair];
    const float x = kFirstOffset + pair % kLanesPerRow * kPixelsPerLane;
    const float y = kFirstOffset + part * kRowsPerLane + pair / kLanesPerRow;
    local_conic.add_absgrad(x, y, pixel_grads.pixels[0].h, sums);
    local_conic.add_absgrad(x + 1.f, y, pixel_grads.pixels[1].h, sums);
  }
  reduce_parts(sums);
  if (primitive >= 0) add_interleaved(absgrad, 2 * size_t(primitive), sums, 2, part);
}

// Accumulates a splat's gradient. Its two lanes add half each.
template <class Accumulator>
__device__ void add_splat(const Accumulator& splats, size_t primitive, const Splat& grad, int part) {
  static_assert(kLanesPerSplat == 2);
  const float4 half =
      part ? float4{grad.c, grad.log_opacity, grad.depth, 0.f} : float4{grad.x, grad.y, grad.a, grad.b};
  if (half.x != 0.f || half.y != 0.f || half.z != 0.f || half.w != 0.f) {
    splats.add(primitive * kSplatSize + part * kSplatSize / 2, half);
  }
}

template <int C, class Accumulator>
__global__ void __launch_bounds__(kBackwardWarps* kWarpSize)
    rasterize_bwd_kernel(RasterizeInputs in, ChannelRange channels, TileLists lists, RasterizeGradients grad,
                         Accumulator splats, Accumulator colors, Accumulator absgrad) {
  constexpr int kUnrolled = C < kMaxPassChannels ? kSplatsPerRound : 1;
  __shared__ SharedStorage<C> warp_storage[kBackwardWarps];
  SharedStorage<C>& storage = warp_storage[threadIdx.x / kWarpSize];
  const Patch patch(in.grid);
  const int lane = lane_id(), image = patch.corner.image, color_offset = in.color_offset(image);
  const int begin = lists.starts[patch.tile];
  if (begin == lists.starts[patch.tile + 1]) return;

  using Pixel = BackwardState<float, C>;
  Pixel pixels[kPixelsPerLane];
  int end = begin;
#pragma unroll
  for (int p = 0; p < kPixelsPerLane; ++p) {
    pixels[p] = patch.inside(in.grid, p)
                    ? init_backward_state<C>(in, channels, image, patch.pixel_index(in.grid, p), grad)
                    : Pixel::outside();
    end = vmax(end, decode_list_index(pixels[p].stop_index));
    GradOutput<C>& grad_output =
        storage.grad_output[lane / kSplatsPerRound][lane % kSplatsPerRound * kPixelsPerLane + p];
#pragma unroll
    for (int k = 0; k <= C; ++k) grad_output.values[k] = pixels[p].grad_output[k];
  }

  PatchIterator<-1> iterator(lists, begin, warp_max(end), patch.index_in_tile, storage.queue);
  const float x[kPixelsPerLane] = {Patch::x(0), Patch::x(1)}, y = Patch::y();
  ListEntry entry;
  while (const int count = iterator.next(entry)) {
    const float2 offset = patch.stage(in, channels, color_offset, entry, storage.staged_splats);
    for (int first = 0; first < count; first += kSplatsPerRound) {
#pragma unroll kUnrolled
      for (int k = 0; k < kSplatsPerRound; ++k) {
        const StagedSplat<C> staged = storage.staged_splats[first + k];
        storage.pixel_grads[k * kLanesPerSplat + lane / kSplatsPerRound][lane % kSplatsPerRound] = {
            pixels[0].backward_step(staged, staged.local_conic.at(x[0], y)),
            pixels[1].backward_step(staged, staged.local_conic.at(x[1], y))};
      }
      __syncwarp();

      const int slot = first + lane / kLanesPerSplat, part = lane % kLanesPerSplat;
      const int primitive = warp_shuffle(entry.primitive, slot);
      const float dx = warp_shuffle(offset.x, slot), dy = warp_shuffle(offset.y, slot);
      const LocalConic local_conic = storage.staged_splats[slot].local_conic;
      const SplatSums<C> sums(storage, part);
      if (absgrad) accumulate_absgrad(storage, local_conic, part, primitive, absgrad);
      if (primitive >= 0) {
        add_splat(splats, primitive, local_conic_vjp(local_conic, dx, dy, sums.moments, sums.values[C]),
                  part);
        const size_t color = size_t(primitive + color_offset) * in.channels + channels.first;
        if (colors) add_interleaved(colors, color, sums.values, channels.count, part);
      }
      __syncwarp();
    }
  }
}

size_t color_values(const RasterizeInputs& in) {
  return size_t(in.grid.primitives()) / in.images_per_color_set * in.channels;
}

}  // namespace

template <>
size_t Rasterizer<Cuda>::backward_bytes(const RasterizeInputs& in, int) const {
  return accumulator_bytes(device, size_t(in.grid.primitives()) * (kSplatSize + 2) + color_values(in));
}

template <>
void Rasterizer<Cuda>::backward(const RasterizeInputs& in, void* scratch, const TileLists& lists,
                                const RasterizeGradients& grad) const {
  const Stream stream(device);
  const size_t num_primitives = in.grid.primitives();
  const AccumulatorArray splats(grad.splats, num_primitives),
      colors(grad.colors, grad.colors ? color_values(in) : 0),
      absgrad(grad.absgrad, grad.absgrad ? 2 * num_primitives : 0);
  splats.clear(stream), colors.clear(stream), absgrad.clear(stream);
  const auto add_to = [&]<class Accumulator>(Accumulator first, auto... others) {
    for_each_pass(in.channels, [&](auto width, ChannelRange channels) {
      launch_patches(stream, rasterize_bwd_kernel<width(), Accumulator>, kBackwardWarps, in.grid, in,
                     channels, lists, grad, first, others...);
    });
  };
  with_accumulators(device, scratch, add_to, splats, colors, absgrad);
}

}  // namespace rk::gaussians3d

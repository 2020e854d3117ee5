// The backward rasteriser of 3D Gaussians on CUDA (gsplat: the backward rasterizer of rasterize_to_pixels).
//
// A warp traverses a segment of a patch's list (segments.h) back to front, in rounds of 16 splats with two
// phases. First each lane undoes the compositing of those splats in its own pixels, and writes each pixel's
// gradient terms to a table in shared memory. Then the table is read transposed: four lanes take each two
// splats, and sum their terms over two rows of the patch each. A warp reduction for each splat instead would
// take more instructions than all the rest.
#include "core/accumulate.cuh"
#include "gaussians3d/segments.cuh"

namespace rk::gaussians3d {

using namespace cuda;

namespace {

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
// pixels lie in part lane / kSplatsPerRound, and in the second it sums half of part lane % kLanesPerSplat.
// The padding columns avoid bank conflicts in the second phase.
template <int C>
struct SharedStorage {
  PixelGradPair pixel_grads[kWarpSize][kSplatsPerRound + 1];  // by splat and part
  GradOutput<C> grad_output[kLanesPerSplat][kPixelsPerPart + 1];
  StagedSplat<C> staged_splats[kWarpSize];
  PatchIterator<-1>::Queue queue;
};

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

// A splat's sums over pixels: its moments, the gradient of its values, and absgrad.
template <int C, class Options>
struct SplatSums {
  static constexpr int kValues = C + Options::kWithDepth;
  float moments[kMoments] = {}, values[C + 1] = {}, absgrad[2] = {};

  // Adds those of another lane.
  __device__ void add_from_lane(const SplatSums& sent, int lane_mask) {
    const auto add = [&](float* to, const float* from, int count) {
#pragma unroll
      for (int k = 0; k < count; ++k) to[k] += __shfl_xor_sync(kFullMask, from[k], lane_mask);
    };
    add(moments, sent.moments, kMoments), add(values, sent.values, kValues);
    if constexpr (Options::kWithAbsgrad) add(absgrad, sent.absgrad, 2);
  }

  // Adds the moments of one row, whose columns are symmetric about the origin.
  __device__ void add_row(const float (&h)[kPatchSize], float y) {
    float one, x, xx;
#pragma unroll
    for (int k = 0; k < kPatchSize / 2; ++k) {
      const float offset = kFirstOffset + k, sum = h[k] + h[kPatchSize - 1 - k],
                  difference = h[k] - h[kPatchSize - 1 - k];
      one = k ? one + sum : sum, x = k ? x + difference * offset : difference * offset;
      xx = k ? xx + sum * (offset * offset) : sum * (offset * offset);
    }
    moments[kOne] += one, moments[kX] += x, moments[kXX] += xx;
    moments[kY] += one * y, moments[kXY] += x * y, moments[kYY] += one * (y * y);
  }
};

// The second phase. A lane sums two rows of the patch for two splats, which share its reads of `grad_output`:
// its own splat, and that of the lane 16 away. Returns its own splat's sums over the whole patch.
template <int C, class Options>
__device__ SplatSums<C, Options> sum_over_pixels(const SharedStorage<C>& storage, int first) {
  constexpr int kOther = kWarpSize / 2, kRows = kRowsPerLane / 2;
  const int lane = lane_id(), part = lane % kLanesPerSplat, first_row = lane / kOther * kRows;
  SplatSums<C, Options> sums[2];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float y = kFirstOffset + part * kRowsPerLane + first_row + row;
    float h[2][kPatchSize];
#pragma unroll
    for (int pair = 0; pair < kLanesPerRow; ++pair) {
      const int at = (first_row + row) * kLanesPerRow + pair;
      const PixelGradPair grads[2] = {storage.pixel_grads[lane][at], storage.pixel_grads[lane ^ kOther][at]};
#pragma unroll
      for (int p = 0; p < kPixelsPerLane; ++p) {
        const int column = pair * kPixelsPerLane + p;
        const GradOutput<C> grad_output = storage.grad_output[part][at * kPixelsPerLane + p];
#pragma unroll
        for (int splat = 0; splat < 2; ++splat) {
          const PixelGrad<float> grad = grads[splat].pixels[p];
          h[splat][column] = grad.h;
#pragma unroll
          for (int k = 0; k < sums->kValues; ++k)
            sums[splat].values[k] += grad.weight * grad_output.values[k];
          const LocalConic& local_conic =
              storage.staged_splats[first + (lane ^ splat * kOther) / kLanesPerSplat].local_conic;
          if (Options::kWithAbsgrad)
            local_conic.add_absgrad(kFirstOffset + column, y, grad.h, sums[splat].absgrad);
        }
      }
    }
    sums[0].add_row(h[0], y), sums[1].add_row(h[1], y);
  }
  sums[0].add_from_lane(sums[1], kOther);
  sums[0].add_from_lane(sums[0], 1);
  return sums[0];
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

// The first phase: undoes the compositing of a round's splats in the lane's pixels, and fills the table.
// Groups with no bit in `needs_checks` take the shorter step.
template <int C, class Options>
__device__ void undo_round(SharedStorage<C>& storage, int first, int count, unsigned needs_checks,
                           BackwardState<float, C>* pixels) {
  constexpr int kGroup = C < kMaxPassChannels ? 8 : 1;
  const int lane = lane_id();
  const float x[kPixelsPerLane] = {Patch::x(0), Patch::x(1)}, y = Patch::y();
  const auto undo_group = [&](int group, auto step) {
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      const StagedSplat<C> staged = storage.staged_splats[first + group + k];
      storage.pixel_grads[(group + k) * kLanesPerSplat + lane / kSplatsPerRound][lane % kSplatsPerRound] = {
          step(pixels[0], staged, staged.local_conic.at(x[0], y)),
          step(pixels[1], staged, staged.local_conic.at(x[1], y))};
    }
  };
#pragma unroll 1
  for (int group = 0; group < kSplatsPerRound && first + group < count; group += kGroup) {
    if (C > 3 || needs_checks >> (first + group) & ((1 << kGroup) - 1)) {
      undo_group(group, [](auto& pixel, const auto&... splat) {
        return pixel.template backward_step<Options::kWithDepth>(splat...);
      });
    } else {
      undo_group(group, [](auto& pixel, const auto&... splat) {
        return pixel.template unchecked_step<Options::kWithDepth>(splat...);
      });
    }
  }
}

// A block is one warp, so that it frees its shared memory as soon as it ends.
template <int C, class Options, class Accumulator>
__global__ void __launch_bounds__(kWarpSize, C == 3 ? 16 : 1)
    rasterize_bwd_kernel(RasterizeInputs in, ChannelRange channels, TileLists lists, RasterizeGradients grad,
                         Accumulator splats, Accumulator colors, Accumulator absgrad) {
  __shared__ SharedStorage<C> storage;
  const Segment segment = find_segment(in.pool, lists, blockIdx.x);
  if (segment.begin == segment.end) return;
  const Patch patch(in.grid, segment.patch);
  const int lane = lane_id(), image = patch.corner.image, color_offset = in.color_offset(image);

  using Pixel = BackwardState<float, C>;
  Pixel pixels[kPixelsPerLane];
  // The splats before `first_stop` were composited by all the pixels, none of whose gradients is NaN.
  int last_stop = segment.begin, first_stop = segment.end;
#pragma unroll
  for (int p = 0; p < kPixelsPerLane; ++p) {
    pixels[p] = patch.inside(in.grid, p)
                    ? init_backward_state<C>(in, channels, image, patch.pixel_index(in.grid, p), grad)
                    : Pixel::outside();
    const int stop = decode_list_index(pixels[p].stop_index);
    last_stop = vmax(last_stop, stop),
    first_stop = vmin(first_stop, pixels[p].transmittance > 0.f ? stop : 0);
    GradOutput<C>& grad_output =
        storage.grad_output[lane / kSplatsPerRound][lane % kSplatsPerRound * kPixelsPerLane + p];
#pragma unroll
    for (int k = 0; k <= C; ++k) grad_output.values[k] = pixels[p].grad_output[k];
  }
  if constexpr (C == SavedPatch::kChannels) {
    if (segment.final_slot >= 0) restore_segment(in.pool, blockIdx.x, segment.final_slot, pixels);
  }
  first_stop = warp_min(first_stop);

  PatchIterator<-1> iterator(lists, segment.begin, vmin(warp_max(last_stop), segment.end),
                             patch.index_in_tile, storage.queue);
  ListEntry entry;
  while (const int count = iterator.next(entry)) {
    const float2 offset = patch.stage(in, channels, color_offset, entry, storage.staged_splats);
    constexpr float kLogUncapped = -0.015f;  // just under that of kMaxAlpha
    const unsigned needs_checks = warp_ballot(
        entry.list_index >= first_stop || storage.staged_splats[lane].local_conic.log_opacity > kLogUncapped);
    for (int first = 0; first < count; first += kSplatsPerRound) {
      undo_round<C, Options>(storage, first, count, needs_checks, pixels);
      __syncwarp();

      const int slot = first + lane / kLanesPerSplat, part = lane % kLanesPerSplat;
      const int primitive = warp_shuffle(entry.primitive, slot);
      const float dx = warp_shuffle(offset.x, slot), dy = warp_shuffle(offset.y, slot);
      const LocalConic local_conic = storage.staged_splats[slot].local_conic;
      const auto sums = sum_over_pixels<C, Options>(storage, first);
      if (primitive >= 0) {
        add_splat(splats, primitive, local_conic_vjp(local_conic, dx, dy, sums.moments, sums.values[C]),
                  part);
        const size_t color = size_t(primitive + color_offset) * in.channels + channels.first;
        if (colors) add_interleaved(colors, color, sums.values, channels.count, part);
        if (Options::kWithAbsgrad) add_interleaved(absgrad, 2 * size_t(primitive), sums.absgrad, 2, part);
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
  const unsigned warps = in.pool.slots + in.grid.tiles() * kPatchesPerTile;
  const auto add_to = [&]<class Accumulator>(Accumulator first, auto... others) {
    for_each_pass(in.channels, [&](auto width, ChannelRange channels) {
      constexpr int C = decltype(width)::value;
      with_options<C>(grad, [&]<class Options>(Options) {
        stream.launch_blocks(rasterize_bwd_kernel<C, Options, Accumulator>, warps, kWarpSize, in, channels,
                             lists, grad, first, others...);
      });
    });
  };
  with_accumulators(device, scratch, add_to, splats, colors, absgrad);
}

}  // namespace rk::gaussians3d

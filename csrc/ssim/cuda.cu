// Fused SSIM on CUDA. A block takes a job through four 1D convolutions: the moments horizontally and
// vertically, then their gradients likewise.
//
// In each, a thread computes a run of neighbours along the filter, so that it reads each input once for all
// of them. The lanes lie along the other axis, and the odd row length in shared memory avoids bank conflicts.
#include "core/launch.cuh"
#include "ssim/tasks.h"

namespace rk::ssim {
namespace {

constexpr int kWindows = 42, kInputs = kWindows + kHalo, kPixels = kWindows - kHalo, kThreads = 320;

template <class Task>
using TileJobFor = TileJob<kWindows, kWindows, Task::kWithGradient>;

// Each convolution's results overwrite its inputs.
union SharedStorage {
  ValuePair pairs[kInputs][kInputs + 1];
  float moments[kMoments][kInputs][kWindows + 1];
  float grad_moments[kMomentGrads][kWindows][kWindows + 1];
};

// One thread's run of a convolution that gives `Length` results along each of `Lines` lines.
template <int Lines, int Length, int Run, int Planes>
struct Filter1D {
  static_assert(Length % Run == 0 && Lines * Length / Run <= kThreads);
  const int line = threadIdx.x % Lines, first = threadIdx.x / Lines * Run;
  float sums[Run][Planes] = {};

  // Computes `sums` from the inputs that `read(line, index, values)` gives. Gradients take the transposed
  // convolution, which mirrors the taps.
  template <bool Mirrored, class Read>
  __device__ __forceinline__ void convolve(const Window1D& window, Read read) {
    __syncthreads();
    if (first < Length) {
#pragma unroll
      for (int input = 0; input < Run + kHalo; ++input) {
        float values[Planes];
        read(line, first + input, values);
#pragma unroll
        for (int k = 0; k < Run; ++k) {
          if (input < k || input > k + kHalo) continue;
          const float tap = window.taps[Mirrored ? kHalo - (input - k) : input - k];
          for (int plane = 0; plane < Planes; ++plane) sums[k][plane] += tap * values[plane];
        }
      }
    }
    __syncthreads();
  }

  // Calls visit(line, index, sums) for the thread's results.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    if (first >= Length) return;
#pragma unroll
    for (int k = 0; k < Run; ++k) visit(line, first + k, sums[k]);
  }
};

// A call has under 2^31 values, and indices of 32 bits save a tenth of the instructions.
__device__ unsigned pixel_index(const auto& job, const ImageShape& shape, int x, int y) {
  return unsigned(job.pixel(shape, x, y));
}

template <class Task>
__device__ void read_pairs(const Task& task, const TileJobFor<Task>& job, SharedStorage& storage) {
  constexpr int kRowsPerStep = kThreads / kInputs;
  const int column = threadIdx.x % kInputs, first_row = threadIdx.x / kInputs;
  if (first_row >= kRowsPerStep) return;
#pragma unroll
  for (int rows = 0; rows < kInputs; rows += kRowsPerStep) {
    const int row = first_row + rows, x = job.left + column, y = job.top + row;
    if (row >= kInputs) break;
    storage.pairs[row][column] =
        task.shape.has_pixel(x, y) ? task.read(pixel_index(job, task.shape, x, y), job.channel) : ValuePair{};
  }
}

// Leaves the moments' gradients in `storage`, and returns the thread's part of the sum of 1 - SSIM over the
// job's own windows.
template <class Task>
__device__ float ssim_windows(const ImageShape& shape, const TileJobFor<Task>& job, SharedStorage& storage) {
  Filter1D<kInputs, kWindows, 7, kMoments> horizontal;
  horizontal.convolve<false>(shape.horizontal, [&](int row, int column, float* values) {
    const ValuePair pair = storage.pairs[row][column];
    pixel_moments(pair.a, pair.b, values);
  });
  horizontal.for_each([&](int row, int column, const float* sums) {
    for (int k = 0; k < kMoments; ++k) storage.moments[k][row][column] = sums[k];
  });

  Filter1D<kWindows, kWindows, 7, kMoments> vertical;
  vertical.convolve<false>(shape.vertical, [&](int column, int row, float* values) {
    for (int k = 0; k < kMoments; ++k) values[k] = storage.moments[k][row][column];
  });
  float total = 0.f;
  vertical.for_each([&](int column, int row, const float* sums) {
    float grad_moments[kMomentGrads];
    const float window_dissimilarity = dissimilarity(sums, grad_moments);
    const bool valid = shape.has_window(job.left + column, job.top + row);
    if (valid && column >= job.kMargin && row >= job.kMargin) total += window_dissimilarity;
    for (int k = 0; Task::kWithGradient && k < kMomentGrads; ++k)
      storage.grad_moments[k][row][column] = valid ? grad_moments[k] : 0.f;
  });
  return total;
}

template <class Task>
__device__ void write_gradients(const Task& task, const TileJobFor<Task>& job, SharedStorage& storage,
                                TileSums& totals) {
  Filter1D<kWindows, kPixels, 8, kMomentGrads> horizontal;
  horizontal.convolve<true>(task.shape.horizontal, [&](int row, int column, float* values) {
    for (int k = 0; k < kMomentGrads; ++k) values[k] = storage.grad_moments[k][row][column];
  });
  horizontal.for_each([&](int row, int column, const float* sums) {
    for (int k = 0; k < kMomentGrads; ++k) storage.grad_moments[k][row][column] = sums[k];
  });

  Filter1D<kPixels, kPixels, 4, kMomentGrads> vertical;
  vertical.convolve<true>(task.shape.vertical, [&](int column, int row, float* values) {
    for (int k = 0; k < kMomentGrads; ++k) values[k] = storage.grad_moments[k][row][column];
  });
  vertical.for_each([&](int column, int row, const float* sums) {
    const int x = job.left + kHalo + column, y = job.top + kHalo + row;
    if (task.shape.has_pixel(x, y))
      task.write(job.image, pixel_index(job, task.shape, x, y), job.channel, sums, totals);
  });
}

__device__ TileSums warp_sum_all(const TileSums& sums) {
  return {warp_sum(sums.dissimilarity), warp_sum(sums.absolute), warp_sum(sums.squared)};
}

template <class Task>
__global__ void __launch_bounds__(kThreads, 3) ssim_kernel(const __grid_constant__ Task task) {
  __shared__ SharedStorage storage;
  __shared__ TileSums warp_sums[kThreads / kWarpSize];
  const TileJobFor<Task> job(task.shape, blockIdx.x);
  read_pairs(task, job, storage);
  TileSums totals = {ssim_windows<Task>(task.shape, job, storage)};
  if constexpr (Task::kWithGradient) write_gradients(task, job, storage, totals);

  totals = warp_sum_all(totals);
  if (lane_id() == 0) warp_sums[threadIdx.x / kWarpSize] = totals;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  totals = warp_sum_all(threadIdx.x < kThreads / kWarpSize ? warp_sums[threadIdx.x] : TileSums{});
  if (threadIdx.x == 0) task.flush(blockIdx.x, totals);
}

template <class Task>
void launch(const Stream& stream, const Task& task) {
  stream.launch_blocks(ssim_kernel<Task>, TileJobFor<Task>::count(task.shape), kThreads, task);
}

}  // namespace

template <>
int Kernels<Cuda>::num_partials(const ImageShape& shape) const {
  return TileJobFor<SsimForward>::count(shape);
}

template <>
void Kernels<Cuda>::run(const SsimForward& task) const {
  launch(Stream(device), task);
}

template <>
void Kernels<Cuda>::run(const SsimBackward& task) const {
  launch(Stream(device), task);
}

template <>
void Kernels<Cuda>::run(const PhotometricLossTask& task) const {
  const Stream stream(device);
  stream.clear(task.losses, PhotometricLossTask::kLosses * sizeof *task.losses);
  launch(stream, task);
}

}  // namespace rk::ssim

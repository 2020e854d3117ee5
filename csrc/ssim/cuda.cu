// A block takes a job through four filters: the moments across and down, then the slopes across and down.
//
// In each, a thread sums a run of neighbours along the filter, so that it reads each input once for all of
// them. The lanes lie the other way, and the table's odd row length keeps them on different banks.
#include "core/launch.cuh"
#include "ssim/tasks.h"

namespace rk::ssim {
namespace {

constexpr int kWindows = 42, kInputs = kWindows + kHalo, kPixels = kWindows - kHalo, kThreads = 320;

template <class Task>
using JobOf = Job<kWindows, kWindows, Task::kWithGradient>;

// Each filter's results take the place of its inputs.
union Table {
  Pair pairs[kInputs][kInputs + 1];
  float moments[kMoments][kInputs][kWindows + 1];
  float slopes[kSlopes][kWindows][kWindows + 1];
};

// A thread's share of a filter that makes `Length` results along each of `Lines` lines.
template <int Lines, int Length, int Run, int Planes>
struct Filter {
  static_assert(Length % Run == 0 && Lines * Length / Run <= kThreads);
  const int line = threadIdx.x % Lines, first = threadIdx.x / Lines * Run;
  float sums[Run][Planes] = {};

  // `read(line, place, values)` gives an input. Slopes go back through the taps, which mirrors them.
  template <bool Mirrored, class Read>
  __device__ __forceinline__ void gather(const Window& window, Read read) {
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

  // Calls visit(line, place, sums) for the thread's results.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    if (first >= Length) return;
#pragma unroll
    for (int k = 0; k < Run; ++k) visit(line, first + k, sums[k]);
  }
};

// A call has under 2^31 values, and indices of 32 bits save a tenth of the instructions.
__device__ unsigned pixel_at(const auto& job, const Extent& extent, int x, int y) {
  return unsigned(job.pixel(extent, x, y));
}

template <class Task>
__device__ void read_pairs(const Task& task, const JobOf<Task>& job, Table& table) {
  constexpr int kRowsAtOnce = kThreads / kInputs;
  const int column = threadIdx.x % kInputs, first_row = threadIdx.x / kInputs;
  if (first_row >= kRowsAtOnce) return;
#pragma unroll
  for (int rows = 0; rows < kInputs; rows += kRowsAtOnce) {
    const int row = first_row + rows, x = job.left + column, y = job.top + row;
    if (row >= kInputs) break;
    table.pairs[row][column] =
        task.extent.has_pixel(x, y) ? task.read(pixel_at(job, task.extent, x, y), job.channel) : Pair{};
  }
}

// Leaves the slopes in the table, and returns the thread's share of 1 - SSIM over the job's own windows.
template <class Task>
__device__ float compare_windows(const Extent& extent, const JobOf<Task>& job, Table& table) {
  Filter<kInputs, kWindows, 7, kMoments> across;
  across.gather<false>(extent.across, [&](int row, int column, float* values) {
    const Pair pair = table.pairs[row][column];
    moments_of(pair.a, pair.b, values);
  });
  across.for_each([&](int row, int column, const float* sums) {
    for (int k = 0; k < kMoments; ++k) table.moments[k][row][column] = sums[k];
  });

  Filter<kWindows, kWindows, 7, kMoments> down;
  down.gather<false>(extent.down, [&](int column, int row, float* values) {
    for (int k = 0; k < kMoments; ++k) values[k] = table.moments[k][row][column];
  });
  float total = 0.f;
  down.for_each([&](int column, int row, const float* sums) {
    float slopes[kSlopes];
    const float gap = dissimilarity(sums, slopes);
    const bool real = extent.has_window(job.left + column, job.top + row);
    if (real && column >= job.kMargin && row >= job.kMargin) total += gap;
    for (int k = 0; Task::kWithGradient && k < kSlopes; ++k)
      table.slopes[k][row][column] = real ? slopes[k] : 0.f;
  });
  return total;
}

template <class Task>
__device__ void write_gradients(const Task& task, const JobOf<Task>& job, Table& table, Totals& totals) {
  Filter<kWindows, kPixels, 8, kSlopes> across;
  across.gather<true>(task.extent.across, [&](int row, int column, float* values) {
    for (int k = 0; k < kSlopes; ++k) values[k] = table.slopes[k][row][column];
  });
  across.for_each([&](int row, int column, const float* sums) {
    for (int k = 0; k < kSlopes; ++k) table.slopes[k][row][column] = sums[k];
  });

  Filter<kPixels, kPixels, 4, kSlopes> down;
  down.gather<true>(task.extent.down, [&](int column, int row, float* values) {
    for (int k = 0; k < kSlopes; ++k) values[k] = table.slopes[k][row][column];
  });
  down.for_each([&](int column, int row, const float* sums) {
    const int x = job.left + kHalo + column, y = job.top + kHalo + row;
    if (task.extent.has_pixel(x, y))
      task.write(job.image, pixel_at(job, task.extent, x, y), job.channel, sums, totals);
  });
}

__device__ Totals over_warp(const Totals& mine) {
  return {warp_sum(mine.dissimilarity), warp_sum(mine.absolute), warp_sum(mine.squared)};
}

template <class Task>
__global__ void __launch_bounds__(kThreads, 3) compare_tiles(const __grid_constant__ Task task) {
  __shared__ Table table;
  __shared__ Totals of_warp[kThreads / kWarpSize];
  const JobOf<Task> job(task.extent, blockIdx.x);
  read_pairs(task, job, table);
  Totals totals = {compare_windows<Task>(task.extent, job, table)};
  if constexpr (Task::kWithGradient) write_gradients(task, job, table, totals);

  totals = over_warp(totals);
  if (lane_id() == 0) of_warp[threadIdx.x / kWarpSize] = totals;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  totals = over_warp(threadIdx.x < kThreads / kWarpSize ? of_warp[threadIdx.x] : Totals{});
  if (threadIdx.x == 0) task.hand_in(blockIdx.x, totals);
}

template <class Task>
void launch(const Stream& stream, const Task& task) {
  stream.launch_blocks(compare_tiles<Task>, JobOf<Task>::count(task.extent), kThreads, task);
}

}  // namespace

template <>
int Kernels<Cuda>::score_parts(const Extent& extent) const {
  return JobOf<Score>::count(extent);
}

template <>
void Kernels<Cuda>::run(const Score& task) const {
  launch(Stream(device), task);
}

template <>
void Kernels<Cuda>::run(const ScoreGradient& task) const {
  launch(Stream(device), task);
}

template <>
void Kernels<Cuda>::run(const PhotoLoss& task) const {
  const Stream stream(device);
  stream.clear(task.errors, PhotoLoss::kErrors * sizeof *task.errors);
  launch(stream, task);
}

}  // namespace rk::ssim

// A thread takes a job through four filters: the moments across and down, then the slopes across and down.
// A vector is eight neighbours in a row, and the planes stay in the thread's cache.
#include <algorithm>

#include "core/threads.h"
#include "ssim/tasks.h"

namespace rk::ssim::cpu {
namespace {

constexpr int kWide = 80, kTall = 58, kRows = kTall + kHalo, kColumns = kWide + 2 * kLanes;

template <class Task>
using JobOf = Job<kWide, kTall, Task::kWithGradient>;

using Planes = float[kMoments][kRows][kColumns];

// Calls visit(row, column, sums) for each vector of results. `Stride` is 1 across, and kColumns down.
template <int Count, int Stride, class Visit>
void filter(const Planes& from, const float* taps, int rows, int columns, Visit visit) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; column += kLanes) {
      Floats sums[Count] = {};
#pragma GCC unroll 11
      for (int tap = 0; tap < kTaps; ++tap) {
        for (int k = 0; k < Count; ++k)
          sums[k] += taps[tap] * load(&from[k][0][0] + row * kColumns + column + tap * Stride);
      }
      visit(row, column, sums);
    }
  }
}

template <int Count>
void filter_across(const Planes& from, const float* taps, int rows, int columns, Planes& to) {
  filter<Count, 1>(from, taps, rows, columns, [&](int row, int column, const Floats* sums) {
    for (int k = 0; k < Count; ++k) store(&to[k][row][column], sums[k]);
  });
}

template <class Task>
void read_moments(const Task& task, const JobOf<Task>& job, int rows, Planes& planes) {
  const int begin = greater(-job.left, 0), end = lesser(kWide + kHalo, task.extent.width - job.left);
  for (int row = 0; row < rows; ++row) {
    float a[kColumns] = {}, b[kColumns] = {};
    if (task.extent.has_pixel(0, job.top + row)) {
      const size_t first = job.pixel(task.extent, 0, job.top + row);
      for (int column = begin; column < end; ++column) {
        const Pair pair = task.read(first + (job.left + column), job.channel);
        a[column] = pair.a, b[column] = pair.b;
      }
    }
    for (int column = 0; column < kColumns; column += kLanes) {
      Floats moments[kMoments];
      moments_of(load(a + column), load(b + column), moments);
      for (int k = 0; k < kMoments; ++k) store(&planes[k][row][column], moments[k]);
    }
  }
}

// Writes the slopes, and returns the sum of 1 - SSIM over the job's own windows.
template <class Task>
float compare_windows(const Extent& extent, const JobOf<Task>& job, int rows, const Planes& from,
                      Planes& to) {
  Floats gaps = {};
  filter<kMoments, kColumns>(
      from, extent.down.taps, rows, kWide, [&](int row, int column, const Floats* sums) {
        Floats slopes[kSlopes];
        const Floats gap = dissimilarity(sums, slopes), x = kLaneIndex + float(job.left + column);
        const float end = extent.has_window(0, job.top + row) ? extent.across.starts : 0;
        const Ints real = x >= 0.f && x < end;
        if (row >= job.kMargin) gaps += keep(real && x >= float(job.left + job.kMargin), gap);
        for (int k = 0; Task::kWithGradient && k < kSlopes; ++k)
          store(&to[k][row][column], keep(real, slopes[k]));
      });
  return total(gaps);
}

// Slopes go back through the taps, which mirrors them.
template <class Task>
void write_gradients(const Task& task, const JobOf<Task>& job, int rows, Planes& slopes, Planes& spare,
                     Totals& totals) {
  const Extent& extent = task.extent;
  const int left = job.left + kHalo, top = job.top + kHalo, width = lesser(job.kWidth, extent.width - left);
  float across[kTaps], down[kTaps];
  std::reverse_copy(extent.across.taps, extent.across.taps + kTaps, across);
  std::reverse_copy(extent.down.taps, extent.down.taps + kTaps, down);
  filter_across<kSlopes>(slopes, across, rows, width, spare);
  filter<kSlopes, kColumns>(spare, down, rows - kHalo, width, [&](int row, int column, const Floats* sums) {
    const size_t first = job.pixel(extent, left + column, top + row);
    for (int lane = 0; lane < lesser(kLanes, width - column); ++lane) {
      const float own[kSlopes] = {sums[kByA][lane], sums[kBySquares][lane], sums[kByError][lane]};
      task.write(job.picture, first + lane, job.channel, own, totals);
    }
  });
}

template <class Task>
void compare_tiles(const Device& device, const Task& shared) {
  parallel_for(device.threads, JobOf<Task>::count(shared.extent), [&](int number) {
    const Task task = shared;  // so that the compiler sees that no store changes it
    const JobOf<Task> job(task.extent, number);
    const int rows = lesser(kTall, task.extent.height - job.top);
    alignas(sizeof(Floats)) Planes one, other;
    read_moments(task, job, rows + kHalo, one);
    filter_across<kMoments>(one, task.extent.across.taps, rows + kHalo, kWide, other);
    Totals totals = {compare_windows<Task>(task.extent, job, rows, other, one)};
    if constexpr (Task::kWithGradient) write_gradients(task, job, rows, one, other, totals);
    task.hand_in(number, totals);
  });
}

}  // namespace

int score_parts(const Extent& extent) { return JobOf<Score>::count(extent); }

void run(const Device& device, const Score& task) { compare_tiles(device, task); }

void run(const Device& device, const ScoreGradient& task) { compare_tiles(device, task); }

void run(const Device& device, const PhotoLoss& task) {
  std::fill_n(task.errors, PhotoLoss::kErrors, 0);
  compare_tiles(device, task);
}

}  // namespace rk::ssim::cpu

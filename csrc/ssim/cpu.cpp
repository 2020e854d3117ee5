// A thread takes a job through four filters: the moments across and down, then the slopes across and down.
// A vector is eight neighbours in a row, and the planes stay in the thread's cache. Each stage is a loop of
// its own: a short loop keeps more vectors in flight.
#include <algorithm>

#include "core/threads.h"
#include "ssim/tasks.h"

namespace rk::ssim {
namespace {

constexpr int kWide = 80, kTall = 58, kRows = kTall + kHalo, kColumns = kWide + 2 * kLanes;

template <class Task>
using JobOf = Job<kWide, kTall, Task::kWithGradient>;

using Plane = float[kRows][kColumns];
using Planes = Plane[kMoments];

template <class Visit>
void each_vector(int rows, int columns, Visit visit) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; column += kLanes) visit(row, column);
  }
}

// `Stride` is 1 across, and kColumns down. Within one plane, the rows under the taps fit in the first cache.
template <int Stride>
void filter(const Planes& from, int planes, const float* taps, int rows, int columns, Planes& to) {
  VFloat weights[kTaps];
  for (int tap = 0; tap < kTaps; ++tap) weights[tap] = broadcast(taps[tap]);
  for (int k = 0; k < planes; ++k) {
    each_vector(rows, columns, [&](int row, int column) {
      const float* first = &from[k][0][0] + row * kColumns + column;
      VFloat sums[3] = {};  // short chains, which overlap
#pragma GCC unroll 11
      for (int tap = 0; tap < kTaps; ++tap) sums[tap % 3] += weights[tap] * load(first + tap * Stride);
      store(&to[k][row][column], sums[0] + sums[1] + sums[2]);
    });
  }
}

// All the values are read before any is used: a vector that is loaded from fresh, smaller stores must wait.
template <class Task>
void read_moments(const Task& task, const JobOf<Task>& job, int rows, Planes& planes) {
  const int begin = vmax(-job.left, 0), end = vmin(kWide + kHalo, task.extent.width - job.left);
  Plane &a = planes[kA], &b = planes[kB];
  std::fill_n(a[0], rows * kColumns, 0.f), std::fill_n(b[0], rows * kColumns, 0.f);
  for (int row = 0; row < rows; ++row) {
    if (!task.extent.has_pixel(0, job.top + row)) continue;
    const size_t first = job.pixel(task.extent, 0, job.top + row);
    for (int column = begin; column < end; ++column) {
      const Pair pair = task.read(first + (job.left + column), job.channel);
      a[row][column] = pair.a, b[row][column] = pair.b;
    }
  }
  each_vector(rows, kColumns, [&](int row, int column) {
    VFloat moments[kMoments];
    moments_of(load(&a[row][column]), load(&b[row][column]), moments);
    for (int k = 0; k < kMoments; ++k) store(&planes[k][row][column], moments[k]);
  });
}

// Turns the windows' moments into their slopes, and returns the sum of 1 - SSIM over the job's own windows.
template <class Task>
float compare_windows(const Extent& extent, const JobOf<Task>& job, int rows, Planes& planes) {
  VFloat gaps = {};
  each_vector(rows, kWide, [&](int row, int column) {
    VFloat moments[kMoments], slopes[kSlopes];
    for (int k = 0; k < kMoments; ++k) moments[k] = load(&planes[k][row][column]);
    const VFloat gap = dissimilarity(moments, slopes), x = kLaneIndex + float(job.left + column);
    const float end = extent.has_window(0, job.top + row) ? extent.across.starts : 0;
    const VInt real = x >= 0.f && x < end;
    if (row >= job.kMargin) gaps += zero_unless(real && x >= float(job.left + job.kMargin), gap);
    for (int k = 0; Task::kWithGradient && k < kSlopes; ++k)
      store(&planes[k][row][column], zero_unless(real, slopes[k]));
  });
  return reduce_add(gaps);
}

// Slopes go back through the taps, which mirrors them.
template <class Task>
void write_gradients(const Task& task, const JobOf<Task>& job, int rows, Planes& slopes, Planes& spare,
                     Totals& totals) {
  const Extent& extent = task.extent;
  const int left = job.left + kHalo, top = job.top + kHalo, width = vmin(job.kWidth, extent.width - left);
  float across[kTaps], down[kTaps];
  std::reverse_copy(extent.across.taps, extent.across.taps + kTaps, across);
  std::reverse_copy(extent.down.taps, extent.down.taps + kTaps, down);
  filter<1>(slopes, kSlopes, across, rows, width, spare);
  filter<kColumns>(spare, kSlopes, down, rows - kHalo, width, slopes);
  for (int row = 0; row < rows - kHalo; ++row) {
    const size_t first = job.pixel(extent, left, top + row);
    for (int column = 0; column < width; ++column) {
      float own[kSlopes];
      for (int k = 0; k < kSlopes; ++k) own[k] = slopes[k][row][column];
      task.write(job.image, first + column, job.channel, own, totals);
    }
  }
}

template <class Task>
void compare_tiles(const Device& device, const Task& shared) {
  parallel_for(device.threads, JobOf<Task>::count(shared.extent), [&](int number) {
    const Task task = shared;  // so that the compiler sees that no store changes it
    const JobOf<Task> job(task.extent, number);
    const int rows = vmin(kTall, task.extent.height - job.top);
    alignas(sizeof(VFloat)) Planes one, other;
    read_moments(task, job, rows + kHalo, one);
    filter<1>(one, kMoments, task.extent.across.taps, rows + kHalo, kWide, other);
    filter<kColumns>(other, kMoments, task.extent.down.taps, rows, kWide, one);
    Totals totals = {compare_windows<Task>(task.extent, job, rows, one)};
    if constexpr (Task::kWithGradient) write_gradients(task, job, rows, one, other, totals);
    task.hand_in(number, totals);
  });
}

}  // namespace

template <>
int Kernels<Cpu>::score_parts(const Extent& extent) const {
  return JobOf<Score>::count(extent);
}

template <>
void Kernels<Cpu>::run(const Score& task) const {
  compare_tiles(device, task);
}

template <>
void Kernels<Cpu>::run(const ScoreGradient& task) const {
  compare_tiles(device, task);
}

template <>
void Kernels<Cpu>::run(const PhotoLoss& task) const {
  std::fill_n(task.errors, PhotoLoss::kErrors, 0);
  compare_tiles(device, task);
}

}  // namespace rk::ssim

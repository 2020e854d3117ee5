// Fused SSIM on the CPU. A thread takes a job through four 1D convolutions: the moments horizontally and
// vertically, then their gradients likewise. A vector is eight neighbours in a row, and the planes stay in
// the thread's cache. Each stage is a loop of its own: a short loop keeps more vectors in flight.
#include <algorithm>

#include "core/threads.h"
#include "ssim/tasks.h"

namespace rk::ssim {
namespace {

constexpr int kWindowsX = 80, kWindowsY = 58, kRows = kWindowsY + kHalo, kColumns = kWindowsX + 2 * kLanes;

template <class Task>
using TileJobFor = TileJob<kWindowsX, kWindowsY, Task::kWithGradient>;

using Plane = float[kRows][kColumns];
using Planes = Plane[kMoments];

template <class Visit>
void for_each_vector(int rows, int columns, Visit visit) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; column += kLanes) visit(row, column);
  }
}

// Convolves each plane with the taps. `Stride` is 1 horizontally, and kColumns vertically. Within one plane,
// the rows under the taps fit in the L1 cache.
template <int Stride>
void filter(const Planes& from, int planes, const float* taps, int rows, int columns, Planes& to) {
  VFloat weights[kTaps];
  for (int tap = 0; tap < kTaps; ++tap) weights[tap] = broadcast(taps[tap]);
  for (int k = 0; k < planes; ++k) {
    for_each_vector(rows, columns, [&](int row, int column) {
      const float* first = &from[k][0][0] + row * kColumns + column;
      VFloat sums[3] = {};  // short dependency chains, which overlap
#pragma GCC unroll 11
      for (int tap = 0; tap < kTaps; ++tap) sums[tap % 3] += weights[tap] * load(first + tap * Stride);
      store(&to[k][row][column], sums[0] + sums[1] + sums[2]);
    });
  }
}

// Writes each pixel's moments. All the values are read before any is used: a vector load from recent scalar
// stores stalls, as they cannot be forwarded to it.
template <class Task>
void read_moments(const Task& task, const TileJobFor<Task>& job, int rows, Planes& planes) {
  const int begin = vmax(-job.left, 0), end = vmin(kWindowsX + kHalo, task.shape.width - job.left);
  Plane &a = planes[kA], &b = planes[kB];
  std::fill_n(a[0], rows * kColumns, 0.f), std::fill_n(b[0], rows * kColumns, 0.f);
  for (int row = 0; row < rows; ++row) {
    if (!task.shape.has_pixel(0, job.top + row)) continue;
    const size_t first = job.pixel(task.shape, 0, job.top + row);
    for (int column = begin; column < end; ++column) {
      const ValuePair pair = task.read(first + (job.left + column), job.channel);
      a[row][column] = pair.a, b[row][column] = pair.b;
    }
  }
  for_each_vector(rows, kColumns, [&](int row, int column) {
    VFloat moments[kMoments];
    pixel_moments(load(&a[row][column]), load(&b[row][column]), moments);
    for (int k = 0; k < kMoments; ++k) store(&planes[k][row][column], moments[k]);
  });
}

// Replaces the windows' moments with their gradients, and returns the sum of 1 - SSIM over the job's own
// windows.
template <class Task>
float ssim_windows(const ImageShape& shape, const TileJobFor<Task>& job, int rows, Planes& planes) {
  VFloat dissimilarity_sum = {};
  for_each_vector(rows, kWindowsX, [&](int row, int column) {
    VFloat moments[kMoments], grad_moments[kMomentGrads];
    for (int k = 0; k < kMoments; ++k) moments[k] = load(&planes[k][row][column]);
    const VFloat window_dissimilarity = dissimilarity(moments, grad_moments),
                 x = kLaneIndex + float(job.left + column);
    const float end = shape.has_window(0, job.top + row) ? shape.horizontal.positions : 0;
    const VInt valid = x >= 0.f && x < end;
    if (row >= job.kMargin)
      dissimilarity_sum += zero_unless(valid && x >= float(job.left + job.kMargin), window_dissimilarity);
    for (int k = 0; Task::kWithGradient && k < kMomentGrads; ++k)
      store(&planes[k][row][column], zero_unless(valid, grad_moments[k]));
  });
  return reduce_add(dissimilarity_sum);
}

// Backpropagates to the pixels by the transposed convolution, which mirrors the taps.
template <class Task>
void write_gradients(const Task& task, const TileJobFor<Task>& job, int rows, Planes& grad_moments,
                     Planes& spare, TileSums& totals) {
  const ImageShape& shape = task.shape;
  const int left = job.left + kHalo, top = job.top + kHalo, width = vmin(job.kWidth, shape.width - left);
  float horizontal[kTaps], vertical[kTaps];
  std::reverse_copy(shape.horizontal.taps, shape.horizontal.taps + kTaps, horizontal);
  std::reverse_copy(shape.vertical.taps, shape.vertical.taps + kTaps, vertical);
  filter<1>(grad_moments, kMomentGrads, horizontal, rows, width, spare);
  filter<kColumns>(spare, kMomentGrads, vertical, rows - kHalo, width, grad_moments);
  for (int row = 0; row < rows - kHalo; ++row) {
    const size_t first = job.pixel(shape, left, top + row);
    for (int column = 0; column < width; ++column) {
      float pixel_grads[kMomentGrads];
      for (int k = 0; k < kMomentGrads; ++k) pixel_grads[k] = grad_moments[k][row][column];
      task.write(job.image, first + column, job.channel, pixel_grads, totals);
    }
  }
}

template <class Task>
void run_jobs(const Device& device, const Task& shared) {
  parallel_for(device.threads, TileJobFor<Task>::count(shared.shape), [&](int job_index) {
    const Task task = shared;  // so that the compiler sees that no store changes it
    const TileJobFor<Task> job(task.shape, job_index);
    const int rows = vmin(kWindowsY, task.shape.height - job.top);
    alignas(sizeof(VFloat)) Planes ping, pong;
    read_moments(task, job, rows + kHalo, ping);
    filter<1>(ping, kMoments, task.shape.horizontal.taps, rows + kHalo, kWindowsX, pong);
    filter<kColumns>(pong, kMoments, task.shape.vertical.taps, rows, kWindowsX, ping);
    TileSums totals = {ssim_windows<Task>(task.shape, job, rows, ping)};
    if constexpr (Task::kWithGradient) write_gradients(task, job, rows, ping, pong, totals);
    task.flush(job_index, totals);
  });
}

}  // namespace

template <>
int Kernels<Cpu>::num_partials(const ImageShape& shape) const {
  return TileJobFor<SsimForward>::count(shape);
}

template <>
void Kernels<Cpu>::run(const SsimForward& task) const {
  run_jobs(device, task);
}

template <>
void Kernels<Cpu>::run(const SsimBackward& task) const {
  run_jobs(device, task);
}

template <>
void Kernels<Cpu>::run(const PhotometricLossTask& task) const {
  std::fill_n(task.losses, PhotometricLossTask::kLosses, 0);
  run_jobs(device, task);
}

}  // namespace rk::ssim

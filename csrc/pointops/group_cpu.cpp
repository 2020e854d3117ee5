// Grouping (PointNet++) on the CPU: a gather of feature rows by neighbour index, and its scatter-add
// backward. Both passes are memory-bound, so they prefetch rows well ahead.
#include <atomic>

#include "core/simd.h"
#include "core/threads.h"
#include "pointops/op.h"

namespace rk::pointops {
namespace {

constexpr int kValuesPerTask = 1 << 16, kMaxTasks = 1 << 20, kPrefetchDistance = 16;

// Prefetches a row's first cache lines. The hardware prefetcher follows a longer one.
void prefetch(const float* row, int channels) {
  constexpr int kLineFloats = 16, kMaxLines = 4;
  for (int c = 0; c < vmin(channels, kLineFloats * kMaxLines); c += kLineFloats) __builtin_prefetch(row + c);
}

// Rows are often a few floats, for which a call to memcpy takes longer than the copy.
void copy_row(const float* from, float* to, int channels) {
  int c = 0;
  for (; c + kLanes <= channels; c += kLanes) store(to + c, load(from + c));
  for (int k = 0; k < kLanes - 1; ++k) {
    if (c + k < channels) to[c + k] = from[c + k];
  }
}

void add_row(const float* from, float* to, int channels) {
  int c = 0;
  for (; c + kLanes <= channels; c += kLanes) store(to + c, load(to + c) + load(from + c));
  for (int k = 0; k < kLanes - 1; ++k) {
    if (c + k < channels) to[c + k] += from[c + k];
  }
}

// Calls body(channels), with a constant for rows as narrow as positions and colours.
template <class Body>
auto with_channels(int channels, const Body& body) {
  constexpr int kMinDynamic = 5;
  return with_constant<0, kMinDynamic>(
      channels, [&](auto known) { return body(known() < kMinDynamic ? known() : channels); });
}

// Copies the rows of `table` that the entries from `begin` to `end` index. Returns whether all are in range.
bool gather_rows(const Grouping op, int64_t channels, int min_index, const float* table, int64_t begin,
                 int64_t end, float* grouped) {
  bool in_range = true;
  for (int64_t entry = begin; entry < end; ++entry) {
    const int row = op.index[entry], upcoming = op.index[vmin(entry + kPrefetchDistance, end - 1)];
    if (op.is_valid_row(upcoming)) prefetch(table + upcoming * channels, channels);
    if (op.is_valid_row(row)) {
      copy_row(table + row * channels, grouped + entry * channels, channels);
    } else {
      std::fill_n(grouped + entry * channels, channels, 0.f);
      in_range &= row >= min_index && row < 0;
    }
  }
  return in_range;
}

// Sums the gradients of some rows of one table, in the order of the entries.
void scatter_add_rows(const int* index, int64_t entries, int channels, RowRange own, const float* grads,
                      float* table) {
  constexpr int kBatch = 2048;
  const int64_t stride = channels;
  std::fill_n(table + own.begin * stride, own.size * stride, 0.f);
  for (int64_t first = 0; first < entries; first += kBatch, index += kBatch, grads += kBatch * stride) {
    int owned[kBatch], count = 0;
    for (int k = 0; k < vmin<int64_t>(kBatch, entries - first); ++k) {
      owned[count] = k;
      count += unsigned(index[k]) - own.begin < unsigned(own.size);
    }
    for (int k = 0; k < count; ++k) {
      const int upcoming = owned[vmin(k + kPrefetchDistance, count - 1)];
      prefetch(table + index[upcoming] * stride, channels), prefetch(grads + upcoming * stride, channels);
      add_row(grads + owned[k] * stride, table + index[owned[k]] * stride, channels);
    }
  }
}

}  // namespace

template <>
size_t Kernels<Cpu>::grouping_bytes(const Grouping&) const {
  return 0;
}

template <>
bool Kernels<Cpu>::gather(const Grouping& op, int min_index, const float* features, float* grouped, void*,
                          int*) const {
  const int64_t entries = op.entries(), per_table = op.lists * op.k;
  const int grain = vmax(kValuesPerTask / vmax(op.channels, 1), int(entries / kMaxTasks) + 1);
  std::atomic<bool> in_range = true;
  parallel_for(device.threads, ceil_div(entries, grain), [&](int task) {
    const int64_t end = vmin(entries, (task + int64_t(1)) * grain);
    for (int64_t begin = int64_t(task) * grain; begin < end;) {
      const int64_t table = begin / per_table, stop = vmin(end, (table + 1) * per_table);
      const float* rows = features + table * op.rows * op.channels;
      with_channels(op.channels, [&](int channels) {
        if (!gather_rows(op, channels, min_index, rows, begin, stop, grouped)) in_range = false;
      });
      begin = stop;
    }
  });
  return in_range;
}

// Each task owns some rows and reads all the indices, so no sum depends on how the rows are divided.
template <>
void Kernels<Cpu>::scatter(const Grouping& op, const float* grad_grouped, float* grad_features, void*,
                           void*) const {
  if (op.table_values() == 0) return;
  const int64_t entries = op.lists * op.k;
  const int parts =
      clamp<int64_t>(entries * op.channels / kValuesPerTask, 1, ceil_div(device.threads, op.tables));
  parallel_for(device.threads, op.tables * parts, [&](int task) {
    const int64_t table = task / parts, part = task % parts;
    const int begin = op.rows * part / parts, end = op.rows * (part + 1) / parts;
    with_channels(op.channels, [&](int channels) {
      scatter_add_rows(op.index + table * entries, entries, channels, {begin, end - begin},
                       grad_grouped + table * entries * channels, grad_features + table * op.rows * channels);
    });
  });
}

}  // namespace rk::pointops

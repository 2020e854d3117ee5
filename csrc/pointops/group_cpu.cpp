// Grouping on the CPU. Both passes wait on memory, so they ask for rows well before they use them.
#include <atomic>

#include "core/simd.h"
#include "core/threads.h"
#include "pointops/op.h"

namespace rk::pointops {
namespace {

constexpr int kValuesInTask = 1 << 16, kMaxTasks = 1 << 20, kAhead = 16;

// The processor follows a longer row by itself.
void prefetch(const float* row, int channels) {
  constexpr int kLine = 16, kMaxLines = 4;
  for (int c = 0; c < vmin(channels, kLine * kMaxLines); c += kLine) __builtin_prefetch(row + c);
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
  constexpr int kWide = 5;
  return with_constant<0, kWide>(channels,
                                 [&](auto known) { return body(known() < kWide ? known() : channels); });
}

// Copies the entries from `begin` to `end`, which all name rows of `table`.
bool gather_from(const Grouping op, int64_t channels, int least, const float* table, int64_t begin,
                 int64_t end, float* grouped) {
  bool in_range = true;
  for (int64_t entry = begin; entry < end; ++entry) {
    const int row = op.index[entry], later = op.index[vmin(entry + kAhead, end - 1)];
    if (op.names_a_row(later)) prefetch(table + later * channels, channels);
    if (op.names_a_row(row)) {
      copy_row(table + row * channels, grouped + entry * channels, channels);
    } else {
      std::fill_n(grouped + entry * channels, channels, 0.f);
      in_range &= row >= least && row < 0;
    }
  }
  return in_range;
}

// Sums the gradients of some rows of one table, in the order of the entries.
void scatter_to(const int* index, int64_t entries, int channels, Rows own, const float* grads, float* table) {
  constexpr int kBatch = 2048;
  const int64_t stride = channels;
  std::fill_n(table + own.begin * stride, own.size * stride, 0.f);
  for (int64_t first = 0; first < entries; first += kBatch, index += kBatch, grads += kBatch * stride) {
    int ours[kBatch], count = 0;
    for (int k = 0; k < vmin<int64_t>(kBatch, entries - first); ++k) {
      ours[count] = k;
      count += unsigned(index[k]) - own.begin < unsigned(own.size);
    }
    for (int k = 0; k < count; ++k) {
      const int later = ours[vmin(k + kAhead, count - 1)];
      prefetch(table + index[later] * stride, channels), prefetch(grads + later * stride, channels);
      add_row(grads + ours[k] * stride, table + index[ours[k]] * stride, channels);
    }
  }
}

}  // namespace

template <>
size_t Kernels<Cpu>::grouping_bytes(const Grouping&) const {
  return 0;
}

template <>
bool Kernels<Cpu>::gather(const Grouping& op, int least, const float* features, float* grouped, void*,
                          int*) const {
  const int64_t entries = op.entries(), of_table = op.lists * op.k;
  const int grain = vmax(kValuesInTask / vmax(op.channels, 1), int(entries / kMaxTasks) + 1);
  std::atomic<bool> in_range = true;
  parallel_for(device.threads, ceil_div(entries, grain), [&](int task) {
    const int64_t end = vmin(entries, (task + int64_t(1)) * grain);
    for (int64_t begin = int64_t(task) * grain; begin < end;) {
      const int64_t table = begin / of_table, stop = vmin(end, (table + 1) * of_table);
      const float* rows = features + table * op.rows * op.channels;
      with_channels(op.channels, [&](int channels) {
        if (!gather_from(op, channels, least, rows, begin, stop, grouped)) in_range = false;
      });
      begin = stop;
    }
  });
  return in_range;
}

// Each task owns some rows and reads all the indices, so no sum depends on how the rows are shared out.
template <>
void Kernels<Cpu>::scatter(const Grouping& op, const float* grad_grouped, float* grad_features, void*,
                           void*) const {
  if (op.table_values() == 0) return;
  const int64_t entries = op.lists * op.k;
  const int parts =
      clamp<int64_t>(entries * op.channels / kValuesInTask, 1, ceil_div(device.threads, op.tables));
  parallel_for(device.threads, op.tables * parts, [&](int task) {
    const int64_t table = task / parts, part = task % parts;
    const int begin = op.rows * part / parts, end = op.rows * (part + 1) / parts;
    with_channels(op.channels, [&](int channels) {
      scatter_to(op.index + table * entries, entries, channels, {begin, end - begin},
                 grad_grouped + table * entries * channels, grad_features + table * op.rows * channels);
    });
  });
}

}  // namespace rk::pointops

// The hash grid on the CPU. Rows and weights are found for a run of points at once, in vectors. The loop
// that then visits the table is so short that many of its cache misses overlap.
//
// Backward, a thread owns one level of one table and adds the points in order.
#include <algorithm>

#include "core/threads.h"
#include "hashgrid/math.h"

namespace rk::hashgrid {
namespace {

constexpr int kRun = 64;
// A task takes up to this many points, and no more than have this many bytes of features.
constexpr size_t kPiecePoints = 2048, kPieceBytes = 128 << 10;
// All the points take levels of up to this many bytes before any takes the next, so that those stay cached.
constexpr size_t kSliceBytes = 4 << 20;

// The cells of the next points on one level.
template <int D>
struct Run {
  static constexpr int kCorners = Cell<D>::kCorners;

  alignas(64) uint32_t rows[kCorners][kRun];
  float weights[kCorners][kRun];
  int usable[kRun];
  int count;

  Run(const Level& level, const float* x, size_t points_left) : count(int(vmin<size_t>(kRun, points_left))) {
    if (level.tiled) {
      fill<true, false>(level, x);  // a tile always fits in its rows
    } else {
      level.hashed ? fill<false, true>(level, x) : fill<false, false>(level, x);
    }
  }

  // The loop is sure to vectorise only if the level's kind is a constant.
  template <bool Tiled, bool Hashed>
  void fill(Level level, const float* x) {
    level.tiled = Tiled, level.hashed = Hashed;
    for (int k = 0, end = count; k < end; ++k) {
      const Cell<D> cell(level, x + k * D);
      usable[k] = cell.usable;
#pragma GCC unroll 8
      for (int corner = 0; corner < kCorners; ++corner) {
        rows[corner][k] = cell.row(level, corner), weights[corner][k] = cell.weight(corner);
      }
    }
  }
};

// Calls body(table, begin, end) over the points of the whole batch, in pieces that have one table.
template <class Body>
void for_each_piece(const Device& device, const Inputs& in, Body body) {
  const size_t point_bytes = in.levels.size() * vmax(in.channels, 1) * sizeof(float);
  const int most = int(clamp<size_t>(kPieceBytes / point_bytes, 1, kPiecePoints)),
            pieces = ceil_div(in.points, most);
  parallel_for(device.threads, in.batch * pieces, [&](int task) {
    const size_t item = task / pieces, skipped = task % pieces * size_t(most), first = item * in.points;
    body(in.tables + item * in.table_stride, first + skipped,
         first + vmin<size_t>(skipped + most, in.points));
  });
}

// A pack in one register. Left to itself, the compiler takes the channels one at a time.
template <int Width>
using Channels [[gnu::vector_size(sizeof(Pack<Width>))]] = float;

template <int Width>
Channels<Width> read(const Pack<Width>& pack) {
  Channels<Width> value;
  std::memcpy(&value, &pack, sizeof pack);
  return value;
}
template <int Width>
void write(Pack<Width>& pack, Channels<Width> value) {
  std::memcpy(&pack, &value, sizeof pack);
}

// `column` is one pack of the table's first row.
template <int D, int Width>
void interpolate(const Run<D>& run, const Pack<Width>* column, size_t packs, Pack<Width>* features) {
  for (int k = 0, count = run.count; k < count; ++k) {
    Channels<Width> sum = {};
    for (int corner = 0; corner < run.kCorners; ++corner) {
      sum += read(column[run.rows[corner][k] * packs]) * run.weights[corner][k];
    }
    write(features[k], sum);
    if (!run.usable[k]) features[k] = {};
  }
}

// The gradients of successive points are `stride` apart, too far for the processor to fetch by itself.
template <int D, int Width>
void spread(const Run<D>& run, const Pack<Width>* grad, size_t stride, Pack<Width>* column, size_t packs) {
  for (int k = 0, count = run.count; k < count; ++k) {
    __builtin_prefetch(grad + (k + kRun) * stride);
    if (!run.usable[k]) continue;
    const Channels<Width> value = read(grad[k * stride]);
    for (int corner = 0; corner < run.kCorners; ++corner) {
      Pack<Width>& sum = column[run.rows[corner][k] * packs];
      write(sum, read(sum) + value * run.weights[corner][k]);
    }
  }
}

// From (packs, points) to (points, packs), in place. Only a piece of one point can exceed kPieceBytes.
template <class Value>
void transpose(Value* piece, size_t packs, size_t points) {
  if (points == 1) return;
  Value copy[kPieceBytes / sizeof(Value)];
  std::copy_n(piece, packs * points, copy);
  for (size_t first = 0; first < points; first += kRun) {
    for (size_t pack = 0; pack < packs; ++pack) {
      for (size_t k = first; k < vmin(first + kRun, points); ++k)
        piece[k * packs + pack] = copy[pack * points + k];
    }
  }
}

size_t end_of_slice(const Inputs& in, size_t first) {
  const size_t most_rows = kSliceBytes / (sizeof(float) * vmax(in.channels, 1));
  size_t past = first + 1, rows = in.levels[first].rows.divisor;
  while (past < in.levels.size() && (rows += in.levels[past].rows.divisor) <= most_rows) ++past;
  return past;
}

// Until its last level, a piece's features lie level by level. A slice then writes whole cache lines, where
// it would otherwise touch one for every point.
template <int D, int Width>
void encode(const Device& device, const Inputs& in, Pack<Width>* features) {
  const size_t packs = in.channels / Width, levels = in.levels.size();
  for (size_t first = 0, past = 0; first < levels; first = past) {
    past = end_of_slice(in, first);
    for_each_piece(device, in, [&](const float* table, size_t begin, size_t end) {
      const auto* rows = reinterpret_cast<const Pack<Width>*>(table);
      Pack<Width>* piece = features + begin * levels * packs;
      const size_t count = end - begin;
      for (size_t level = first; level < past; ++level) {
        for (size_t k = 0; k < count; k += kRun) {
          const Run<D> run(in.levels[level], in.x + (begin + k) * D, count - k);
          for (size_t pack = 0; pack < packs; ++pack) {
            interpolate(run, rows + pack, packs, piece + (level * packs + pack) * count + k);
          }
        }
      }
      if (past == levels) transpose(piece, levels * packs, count);
    });
  }
}

template <int D, int Width>
void to_tables(const Device& device, const Inputs& in, const Pack<Width>* grad, float* grad_tables) {
  const size_t packs = in.channels / Width, levels = in.levels.size();
  const size_t tables = in.table_stride ? in.batch : 1, points = size_t(in.points) * in.batch / tables;
  parallel_for(device.threads, int(tables * levels), [&](int task) {
    const size_t item = task / levels, level = levels - 1 - task % levels;  // the slowest first
    auto* table = reinterpret_cast<Pack<Width>*>(grad_tables + item * in.table_stride);
    for (size_t first = item * points, end = first + points; first < end; first += kRun) {
      const Run<D> run(in.levels[level], in.x + first * D, end - first);
      for (size_t pack = 0; pack < packs; ++pack) {
        spread(run, grad + (first * levels + level) * packs + pack, levels * packs, table + pack, packs);
      }
    }
  });
}

template <int D, int Width>
void to_points(const Device& device, const Inputs& in, const Pack<Width>* grad, float* grad_x) {
  const size_t packs = in.channels / Width, levels = in.levels.size();
  for_each_piece(device, in, [&](const float* table, size_t begin, size_t end) {
    std::fill(grad_x + begin * D, grad_x + end * D, 0.f);
    for (size_t level = 0; level < levels; ++level) {
      for (size_t point = begin; point < end; ++point) {
        float sum[D] = {};
        add_point_gradient<D>(in.levels[level], in.x + point * D, reinterpret_cast<const Pack<Width>*>(table),
                              packs, grad + (point * levels + level) * packs, sum);
        for (int d = 0; d < D; ++d) grad_x[point * D + d] += sum[d];
      }
    }
  });
}

}  // namespace

template <>
void Kernels<Cpu>::forward(const Inputs& in, float* features) const {
  with_shape(
      in, [&](auto d, auto width) { encode<d()>(device, in, reinterpret_cast<Pack<width()>*>(features)); },
      in.tables, features);
}

template <>
void Kernels<Cpu>::backward(const Inputs& in, void*, const Gradients& grad) const {
  with_shape(
      in,
      [&](auto d, auto width) {
        const auto* upstream = reinterpret_cast<const Pack<width()>*>(grad.features);
        if (grad.tables) to_tables<d()>(device, in, upstream, grad.tables);
        if (grad.x) to_points<d()>(device, in, upstream, grad.x);
      },
      in.tables, grad.features, grad.tables);
}

}  // namespace rk::hashgrid

// The hash grid on the CPU. Rows and weights are found for a run of points at once, in vectors. The loop
// that then visits the table is so short that many of its cache misses overlap.
//
// Backward, a thread owns one level of one table and adds the points in order.
#include <algorithm>

#include "core/pages.h"
#include "core/threads.h"
#include "hashgrid/math.h"

namespace rk::hashgrid::cpu {
namespace {

constexpr int kRun = 64;
// A task goes through several levels, while its points' features stay in the cache.
constexpr int kPointsInTask = 2048;
// All the points take levels of up to this many bytes before any takes the next, so that those stay cached.
constexpr size_t kSliceBytes = 4 << 20;

template <int D>
struct Run {
  static constexpr int kCorners = Cell<D>::kCorners;

  uint32_t rows[kCorners][kRun];
  float weights[kCorners][kRun];
  int usable[kRun];

  Run(const Level& level, const float* x, int count) {
    level.tiled ? fill<true>(level, x, count) : fill<false>(level, x, count);
  }

  template <bool Tiled>
  void fill(Level level, const float* x, int count) {
    level.tiled = Tiled;
    for (int k = 0; k < count; ++k) {
      const Cell<D> cell(level, x + k * D);
      usable[k] = cell.usable;
#pragma GCC unroll 8
      for (int corner = 0; corner < kCorners; ++corner) {
        rows[corner][k] = cell.row(level, corner), weights[corner][k] = cell.weight(corner);
      }
    }
  }
};

// Calls visit(run, k, point) for the points from `begin` to `end` of one level.
template <int D, class Visit>
void for_each_cell(const Level& level, const float* x, size_t begin, size_t end, Visit visit) {
  for (size_t first = begin; first < end; first += kRun) {
    const int count = int(lesser<size_t>(kRun, end - first));
    const Run<D> run(level, x + first * D, count);
    for (int k = 0; k < count; ++k) visit(run, k, first + k);
  }
}

// Calls body(table, begin, end) over the points of the whole batch, in pieces that have one table.
template <class Body>
void for_each_piece(const Device& device, const Inputs& in, Body body) {
  const int pieces = ceil_div(in.points, kPointsInTask);
  parallel_for(device.threads, in.batch * pieces, [&](int task) {
    const size_t item = task / pieces, skipped = task % pieces * size_t(kPointsInTask),
                 first = item * in.points;
    body(in.tables + item * in.table_stride, first + skipped,
         first + lesser<size_t>(skipped + kPointsInTask, in.points));
  });
}

template <int D, int Width>
void encode_level(const Inputs& in, size_t level, const float* table, size_t begin, size_t end,
                  Pack<Width>* features) {
  const size_t packs = in.channels / Width, levels = in.levels.size();
  for_each_cell<D>(in.levels[level], in.x, begin, end, [=](const Run<D>& run, int k, size_t point) {
    for (size_t pack = 0; pack < packs; ++pack) {
      const auto* column = reinterpret_cast<const Pack<Width>*>(table) + pack;
      Pack<Width> sum = {};
      for (int corner = 0; corner < run.kCorners; ++corner) {
        sum.add(column[run.rows[corner][k] * packs], run.weights[corner][k]);
      }
      features[(point * levels + level) * packs + pack] = run.usable[k] ? sum : Pack<Width>{};
    }
  });
}

size_t end_of_slice(const Inputs& in, size_t first) {
  const size_t most_rows = kSliceBytes / (sizeof(float) * greater(in.channels, 1));
  size_t past = first + 1, rows = in.levels[first].rows.divisor;
  while (past < in.levels.size() && (rows += in.levels[past].rows.divisor) <= most_rows) ++past;
  return past;
}

template <int D, int Width>
void encode(const Device& device, const Inputs& in, Pack<Width>* features) {
  for (size_t first = 0, past = 0; first < in.levels.size(); first = past) {
    past = end_of_slice(in, first);
    for_each_piece(device, in, [&](const float* table, size_t begin, size_t end) {
      for (size_t level = first; level < past; ++level) {
        encode_level<D>(in, level, table, begin, end, features);
      }
    });
  }
}

template <int D, int Width>
void to_tables(const Device& device, const Inputs& in, const Pack<Width>* grad, float* grad_tables) {
  // In points. Their gradients lie too far apart for the processor to fetch by itself.
  constexpr int kAhead = 32;
  const size_t packs = in.channels / Width, levels = in.levels.size();
  const size_t tables = in.table_stride ? in.batch : 1, points = size_t(in.points) * in.batch / tables;
  parallel_for(device.threads, int(tables * levels), [&](int task) {
    const size_t item = task / levels, level = levels - 1 - task % levels;  // the slowest first
    auto* table = reinterpret_cast<Pack<Width>*>(grad_tables + item * in.table_stride);
    for_each_cell<D>(in.levels[level], in.x, item * points, (item + 1) * points,
                     [=](const Run<D>& run, int k, size_t point) {
                       const Pack<Width>* own = grad + (point * levels + level) * packs;
                       __builtin_prefetch(own + kAhead * levels * packs);
                       for (size_t pack = 0; pack < packs && run.usable[k]; ++pack) {
                         const Pack<Width> value = own[pack];
                         for (int corner = 0; corner < run.kCorners; ++corner) {
                           table[run.rows[corner][k] * packs + pack].add(value, run.weights[corner][k]);
                         }
                       }
                     });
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

void forward(const Device& device, const Inputs& in, float* features) {
  advise_huge_pages(features, int64_t(in.batch) * in.points * in.levels.size() * in.channels);
  with_shape(
      in, [&](auto d, auto width) { encode<d()>(device, in, reinterpret_cast<Pack<width()>*>(features)); },
      in.tables, features);
}

void backward(const Device& device, const Inputs& in, const Gradients& grad) {
  with_shape(
      in,
      [&](auto d, auto width) {
        const auto* upstream = reinterpret_cast<const Pack<width()>*>(grad.features);
        if (grad.tables) to_tables<d()>(device, in, upstream, grad.tables);
        if (grad.x) to_points<d()>(device, in, upstream, grad.x);
      },
      in.tables, grad.features, grad.tables);
}

}  // namespace rk::hashgrid::cpu

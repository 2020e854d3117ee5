// The multiresolution hash encoding on the CPU. Table rows and weights are computed for a run of points at
// once, in SIMD. The loop that then reads the hash table is so short that many of its cache misses overlap.
//
// In the backward pass, a thread owns one level of one table and adds the points in order.
#include <algorithm>

#include "core/threads.h"
#include "hashgrid/math.h"

namespace rk::hashgrid {
namespace {

constexpr int kRunSize = 64;
// A task takes a chunk of at most this many points, with at most this many bytes of features.
constexpr size_t kMaxChunkPoints = 2048, kMaxChunkBytes = 128 << 10;
// A slice is consecutive levels of at most this many bytes. All the points take one slice before any takes
// the next, so that it stays cached.
constexpr size_t kSliceBytes = 4 << 20;

// The corner rows and weights of up to kRunSize consecutive points, on one level.
template <int D>
struct CellRun {
  static constexpr int kCorners = 1 << D;

  alignas(64) uint32_t rows[kCorners][kRunSize];
  float weights[kCorners][kRunSize];
  int valid[kRunSize];
  int count;

  CellRun(const Inputs& in, const Level& level, size_t first, size_t end)
      : count(int(vmin<size_t>(kRunSize, end - first))) {
    const float* x = in.x + first * D;
    if (level.tiled) {
      fill<true, false>(level, x);  // a tile always fits in its rows
    } else {
      level.hashed ? fill<false, true>(level, x) : fill<false, false>(level, x);
    }
    if (in.directions) differentiate_weights(level, x, in.directions + first * D);
  }

  // The loop is sure to vectorise only if the level's kind is a constant.
  template <bool Tiled, bool Hashed>
  void fill(Level level, const float* x) {
    level.tiled = Tiled, level.hashed = Hashed;
    for (int k = 0, end = count; k < end; ++k) {
      const Cell<D, false> cell(level, x + k * D, nullptr);
      valid[k] = cell.valid;
#pragma GCC unroll 8
      for (int corner = 0; corner < kCorners; ++corner) {
        rows[corner][k] = cell.row(level, corner), weights[corner][k] = cell.weight(corner);
      }
    }
  }

  void differentiate_weights(Level level, const float* x, const float* directions) {
    for (int k = 0, end = count; k < end; ++k) {
      const Cell<D, true> cell(level, x + k * D, directions + k * D);
#pragma GCC unroll 8
      for (int corner = 0; corner < kCorners; ++corner) weights[corner][k] = cell.weight(corner);
    }
  }
};

// Calls body(table_start, begin, end) over the points of the whole batch, in chunks that each use one table.
template <class Body>
void for_each_chunk(const Device& device, const Inputs& in, Body body) {
  const size_t point_bytes = in.levels.size() * vmax(in.channels, 1) * sizeof(float);
  const int chunk_size = int(clamp<size_t>(kMaxChunkBytes / point_bytes, 1, kMaxChunkPoints)),
            chunks = ceil_div(in.points, chunk_size);
  parallel_for(device.threads, in.batch * chunks, [&](int task) {
    const size_t table_index = task / chunks, offset = task % chunks * size_t(chunk_size),
                 first = table_index * in.points;
    body(table_index * in.table_stride, first + offset, first + vmin<size_t>(offset + chunk_size, in.points));
  });
}

// A pack in one register. Left to itself, the compiler takes the channels one at a time.
template <int Width>
using PackVector [[gnu::vector_size(sizeof(Pack<Width>))]] = float;

template <int Width>
PackVector<Width> read(const Pack<Width>& pack) {
  PackVector<Width> value;
  std::memcpy(&value, &pack, sizeof pack);
  return value;
}
template <int Width>
void write(Pack<Width>& pack, PackVector<Width> value) {
  std::memcpy(&pack, &value, sizeof pack);
}

// Calls body(load), where load(corner, k) is one pack of that corner's row. `column` is the index of that
// pack's first value in the table's first row. 16-bit values are gathered first, so that they are converted
// in SIMD.
template <int Width, int D, class Body>
void with_corner_packs(const CellRun<D>& run, Tables tables, size_t column, size_t packs, Body body) {
  if (tables.type == StorageType::kFloat32) {
    const auto* values = as_packs<Width>(static_cast<const float*>(tables.values) + column);
    return body([&](int corner, int k) -> const Pack<Width>& { return values[run.rows[corner][k] * packs]; });
  }
  const auto* values = as_packs<Width>(static_cast<const uint16_t*>(tables.values) + column);
  const int size = run.kCorners * run.count * Width;
  uint16_t bits[CellRun<D>::kCorners * kRunSize * Width];
  alignas(64) float converted[CellRun<D>::kCorners * kRunSize * Width];
  for (int k = 0, count = run.count; k < count; ++k) {
    for (int corner = 0; corner < run.kCorners; ++corner) {
      std::memcpy(bits + (k * run.kCorners + corner) * Width, values + run.rows[corner][k] * packs,
                  sizeof *values);
    }
  }
  if (tables.type == StorageType::kFloat16) {
    for (int k = 0; k < size; ++k) converted[k] = Float16{bits[k]};
  } else {
    for (int k = 0; k < size; ++k) converted[k] = BFloat16{bits[k]};
  }
  body([&](int corner, int k) -> const Pack<Width>& {
    return as_packs<Width>(converted)[k * run.kCorners + corner];
  });
}

// Interpolates one pack of features for each point.
template <int D, int Width, class Load>
void interpolate(const CellRun<D>& run, Load load, Pack<Width>* features) {
  for (int k = 0, count = run.count; k < count; ++k) {
    PackVector<Width> sum = {};
    for (int corner = 0; corner < run.kCorners; ++corner)
      sum += read(load(corner, k)) * run.weights[corner][k];
    write(features[k], sum);
    if (!run.valid[k]) features[k] = {};
  }
}

// The adjoint of `interpolate`. Successive points' gradients are `stride` apart, too far for hardware
// prefetch.
template <int D, int Width>
void scatter(const CellRun<D>& run, const Pack<Width>* grad, size_t stride, Pack<Width>* column,
             size_t packs) {
  for (int k = 0, count = run.count; k < count; ++k) {
    __builtin_prefetch(grad + (k + kRunSize) * stride);
    if (!run.valid[k]) continue;
    const PackVector<Width> value = read(grad[k * stride]);
    for (int corner = 0; corner < run.kCorners; ++corner) {
      Pack<Width>& sum = column[run.rows[corner][k] * packs];
      write(sum, read(sum) + value * run.weights[corner][k]);
    }
  }
}

// Transposes (packs, points) to (points, packs) in place. Only a one-point chunk can exceed
// kMaxChunkBytes.
template <class Value>
void transpose(Value* chunk, size_t packs, size_t points) {
  if (points == 1) return;
  Value copy[kMaxChunkBytes / sizeof(Value)];
  std::copy_n(chunk, packs * points, copy);
  for (size_t first = 0; first < points; first += kRunSize) {
    for (size_t pack = 0; pack < packs; ++pack) {
      for (size_t k = first; k < vmin(first + kRunSize, points); ++k)
        chunk[k * packs + pack] = copy[pack * points + k];
    }
  }
}

size_t slice_end(const Inputs& in, StorageType type, size_t first_level) {
  const size_t max_rows = kSliceBytes / (size_t(storage_size(type)) * vmax(in.channels, 1));
  size_t end_level = first_level + 1, rows = in.levels[first_level].rows.divisor;
  while (end_level < in.levels.size() && (rows += in.levels[end_level].rows.divisor) <= max_rows) ++end_level;
  return end_level;
}

// The forward pass. Until its last level, a chunk's features are stored level by level. A slice then writes
// whole cache lines, where it would otherwise touch one for every point.
template <int D, int Width>
void encode(const Device& device, const Inputs& in, Tables tables, Pack<Width>* features) {
  const size_t packs = in.channels / Width, levels = in.levels.size();
  for (size_t first_level = 0, end_level = 0; first_level < levels; first_level = end_level) {
    end_level = slice_end(in, tables.type, first_level);
    for_each_chunk(device, in, [&](size_t table_start, size_t begin, size_t end) {
      Pack<Width>* chunk = features + begin * levels * packs;
      const size_t count = end - begin;
      for (size_t level = first_level; level < end_level; ++level) {
        for (size_t k = 0; k < count; k += kRunSize) {
          const CellRun<D> run(in, in.levels[level], begin + k, end);
          for (size_t pack = 0; pack < packs; ++pack) {
            with_corner_packs<Width>(run, tables, table_start + pack * Width, packs, [&](auto load) {
              interpolate(run, load, chunk + (level * packs + pack) * count + k);
            });
          }
        }
      }
      if (end_level == levels) transpose(chunk, levels * packs, count);
    });
  }
}

template <int D, int Width>
void table_gradients(const Device& device, const Inputs& in, const Pack<Width>* grad, float* grad_tables) {
  const size_t packs = in.channels / Width, levels = in.levels.size();
  const size_t tables = in.table_stride ? in.batch : 1, points = size_t(in.points) * in.batch / tables;
  parallel_for(device.threads, int(tables * levels), [&](int task) {
    const size_t table_index = task / levels, level = levels - 1 - task % levels;  // the slowest first
    auto* table = reinterpret_cast<Pack<Width>*>(grad_tables + table_index * in.table_stride);
    for (size_t first = table_index * points, end = first + points; first < end; first += kRunSize) {
      const CellRun<D> run(in, in.levels[level], first, end);
      for (size_t pack = 0; pack < packs; ++pack) {
        scatter(run, grad + (first * levels + level) * packs + pack, levels * packs, table + pack, packs);
      }
    }
  });
}

// Adds one level's terms to the gradients of a run's points, given those of their corners' weights.
template <bool Directional, int D>
void add_point_gradients(const Inputs& in, Level level, size_t first, const CellRun<D>& run,
                         const float (*grad_weights)[kRunSize], float* __restrict grad_x) {
  const float *x = in.x + first * D, *directions = Directional ? in.directions + first * D : nullptr;
  for (int k = 0, count = run.count; k < count; ++k) {
    const Cell<D, Directional> cell(level, x + k * D, Directional ? directions + k * D : nullptr);
    float sum[D] = {};
#pragma GCC unroll 8
    for (int corner = 0; corner < run.kCorners; ++corner) {
      cell.add_point_gradient(level, corner, grad_weights[corner][k], sum);
    }
    for (int d = 0; d < D; ++d) grad_x[k * D + d] += run.valid[k] ? sum[d] : 0.f;
  }
}

template <int D, int Width>
void point_gradients(const Device& device, const Inputs& in, Tables tables, const Pack<Width>* grad,
                     float* grad_x) {
  const size_t packs = in.channels / Width, levels = in.levels.size();
  for_each_chunk(device, in, [&](size_t table_start, size_t begin, size_t end) {
    std::fill(grad_x + begin * D, grad_x + end * D, 0.f);
    for (size_t level = 0; level < levels; ++level) {
      for (size_t first = begin; first < end; first += kRunSize) {
        const CellRun<D> run(in, in.levels[level], first, end);
        float grad_weights[CellRun<D>::kCorners][kRunSize] = {};
        for (size_t pack = 0; pack < packs; ++pack) {
          with_corner_packs<Width>(run, tables, table_start + pack * Width, packs, [&](auto load) {
            for (int k = 0, count = run.count; k < count; ++k) {
              const Pack<Width> value = grad[((first + k) * levels + level) * packs + pack];
              for (int corner = 0; corner < run.kCorners; ++corner) {
                grad_weights[corner][k] += load(corner, k).dot(value);
              }
            }
          });
        }
        with_constant<0, 1>(in.directions != nullptr, [&](auto directional) {
          add_point_gradients<bool(directional())>(in, in.levels[level], first, run, grad_weights,
                                                   grad_x + first * D);
        });
      }
    }
  });
}

}  // namespace

template <>
void Kernels<Cpu>::forward(const Inputs& in, Tables tables, float* features) const {
  with_dims_and_width(in, tables, features, [&](auto d, auto width) {
    encode<d()>(device, in, tables, reinterpret_cast<Pack<width()>*>(features));
  });
}

template <>
void Kernels<Cpu>::backward_points(const Inputs& in, Tables tables, const float* grad_features,
                                   float* grad_x) const {
  with_dims_and_width(in, tables, grad_features, [&](auto d, auto width) {
    point_gradients<d()>(device, in, tables, as_packs<width()>(grad_features), grad_x);
  });
}

template <>
void Kernels<Cpu>::backward_tables(const Inputs& in, void*, const float* grad_features,
                                   float* grad_tables) const {
  with_dims_and_width(in, {grad_tables, StorageType::kFloat32}, grad_features, [&](auto d, auto width) {
    table_gradients<d()>(device, in, as_packs<width()>(grad_features), grad_tables);
  });
}

}  // namespace rk::hashgrid

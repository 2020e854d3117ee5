// What the brute-force searches of both devices share: the layout of the points, and their distances.
//
// A cloud is stored in tiles of 32 points, axis by axis, so that consecutive lanes read consecutive floats.
// The lanes measure a group of queries at once, which loads each coordinate once for all of them.
#pragma once

#include "pointops/neighbors.h"

namespace rk::pointops {

constexpr int kTileSize = 32, kGroupSize = 4;

// A batch of clouds in tiles. A spare slot, or a point that is not finite, is all NaNs.
struct TiledClouds {
  int count, size, padded_size, dims;
  float* values;

  TiledClouds(Arena& arena, const Clouds& clouds, int dims)
      : count(clouds.count),
        size(clouds.max_size),
        padded_size(ceil_div(size, kTileSize) * kTileSize),
        dims(dims),
        values(arena.allocate<float>(size_t(count) * padded_size * dims)) {}

  // A point's first coordinate. The others follow at a stride of kTileSize.
  RK_HD float* at(int cloud, int row) const {
    const int lane = row % kTileSize;
    return values + (int64_t(cloud) * padded_size + row - lane) * dims + lane;
  }
  RK_HD bool valid(int cloud, int row) const { return is_finite(*at(cloud, row)); }

  // Runs for each slot.
  struct Fill;

  template <class Runner>
  void fill(const Runner& runner, const float* positions) const;
};

struct TiledClouds::Fill {
  TiledClouds tiles;
  const float* positions;

  RK_HD void operator()(int slot) const {
    const int cloud = slot / tiles.padded_size, row = slot % tiles.padded_size;
    const int64_t first = (int64_t(cloud) * tiles.size + row) * tiles.dims;
    bool valid = row < tiles.size;
    for (int axis = 0; valid && axis < tiles.dims; ++axis) valid = is_finite(positions[first + axis]);
    float* to = tiles.at(cloud, row);
    for (int axis = 0; axis < tiles.dims; ++axis, to += kTileSize)
      *to = valid ? positions[first + axis] : uint_as_float(kNanBits);
  }
};

template <class Runner>
void TiledClouds::fill(const Runner& runner, const float* positions) const {
  runner.for_each(count * padded_size, Fill{*this, positions});
}

// A value for each of Size consecutive queries. Their coordinates on one axis are one aligned load.
template <class T, int Size>
struct alignas(sizeof(T) * Size) PerQuery {
  T values[Size];
};

// The distances from Size queries, at a multiple of Size in their tile, to a point in each lane of a T.
template <int Norm, class T, int Size>
RK_HD PerQuery<T, Size> tile_distances(const float* points, const float* queries, int dims) {
  PerQuery<T, Size> sums = {};
  for (int axis = 0; axis < dims; ++axis, points += kTileSize, queries += kTileSize) {
    const auto from = *reinterpret_cast<const PerQuery<float, Size>*>(queries);
    const T to = *reinterpret_cast<const T*>(points);
    for (int k = 0; k < Size; ++k) sums.values[k] = add_axis(Norm, sums.values[k], to - from.values[k]);
  }
  return sums;
}

// A search's clouds in tiles. Its queries are served in groups, which never span two clouds.
struct TiledSearch {
  NeighborSearch op;
  TiledClouds points, queries;
  int points_per_hit;

  TiledSearch(Arena& arena, const NeighborSearch& op)
      : op(op),
        points(arena, op.points.clouds, op.dims),
        queries(op.self_query ? points : TiledClouds(arena, op.queries.clouds, op.dims)),
        points_per_hit(op.points_per_hit()) {}

  template <class Runner>
  void fill(const Runner& runner) const {
    points.fill(runner, op.points.positions);
    if (!op.self_query) queries.fill(runner, op.queries.positions);
  }

  RK_HD int groups_per_cloud() const { return ceil_div(queries.size, kGroupSize); }
  RK_HD int groups() const { return queries.count * groups_per_cloud(); }
};

// One group of a search's queries. The last of a cloud may have fewer than kGroupSize.
struct QueryGroup {
  const TiledSearch& search;
  int cloud, first, size;
  bool valid[kGroupSize];

  RK_HD QueryGroup(const TiledSearch& search, int group)
      : search(search),
        cloud(group / search.groups_per_cloud()),
        first(group % search.groups_per_cloud() * kGroupSize),
        size(vmin(int(kGroupSize), search.queries.size - first)) {
    for (int k = 0; k < kGroupSize; ++k) valid[k] = search.queries.valid(cloud, first + k);
  }

  // The row of the k-th query in the whole batch.
  RK_HD int query(int k) const { return cloud * search.queries.size + first + k; }

  // Whether a ball query that has this many hits in the points so far should scan more.
  RK_HD bool keeps_scanning(int k, int hits, int scanned) const {
    return valid[k] && hits < search.op.k && scanned < (hits + int64_t(2)) * search.points_per_hit;
  }
  // What fills the slots that it has left when its group stops.
  RK_HD int padding(int k, int scanned) const {
    return valid[k] && scanned < search.points.size ? NeighborSearch::kLeftToTree : NeighborSearch::kEmpty;
  }

  template <int Norm, class T>
  RK_HD PerQuery<T, kGroupSize> distances(int row) const {
    return tile_distances<Norm, T, kGroupSize>(search.points.at(cloud, row), search.queries.at(cloud, first),
                                               search.op.dims);
  }
};

// Farthest point sampling's clouds in tiles, and each point's squared distance to its nearest sample.
struct TiledFps {
  BruteForceFps op;
  TiledClouds points;
  float* dist2;

  TiledFps(Arena& arena, const BruteForceFps& op)
      : op(op),
        points(arena, op.points.clouds, op.dims),
        dist2(arena.allocate<float>(size_t(points.count) * points.padded_size)) {}

  RK_HD float* distances(int cloud) const { return dist2 + int64_t(cloud) * points.padded_size; }
  RK_HD int* samples(int cloud) const { return op.index + int64_t(cloud) * op.count; }

  // As in math.h, the first valid point is picked first.
  RK_HD float init(int cloud, int row) const {
    return distances(cloud)[row] = points.valid(cloud, row) ? kInfinity : 0.f;
  }

  // Updates the distances of a point in each lane of a T, and returns them.
  template <class T>
  RK_HD T add_sample(int cloud, int row, int sample) const {
    T& nearest = *reinterpret_cast<T*>(distances(cloud) + row);
    const auto to_sample =
        tile_distances<kL2, T, 1>(points.at(cloud, row), points.at(cloud, sample), op.dims);
#ifdef __CUDA_ARCH__
    // By their bits, as a comparison of floats would flush subnormal ones to zero.
    return nearest = uint_as_float(vmin(float_as_uint(to_sample.values[0]), float_as_uint(nearest)));
#else
    return nearest = vmin(to_sample.values[0], nearest);
#endif
  }
};

}  // namespace rk::pointops

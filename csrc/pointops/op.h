// The point ops: what each takes, and its entry on each device.
#pragma once

#include "pointops/clouds.h"

namespace rk::pointops {

struct Input {
  const float* positions;  // (total, 3)
  Clouds clouds;

  // Indices count from the start of the array in packed clouds, and from the cloud's own in a batch.
  RK_HD int origin(int cloud) const { return clouds.ends ? 0 : clouds.begin(cloud); }
};

struct Knn {
  // What pointops puts in a slot that the cloud cannot fill, beside the cloud's first index.
  static constexpr float kPaddedDistance = 1e5f;

  Input points, queries;
  bool of_itself;  // the queries are the points
  int k;
  bool padded;
  int* index;  // (queries, k)
  float* distance;

  RK_HD void write(int cloud, int query, int slot, Key key) const {
    const int64_t at = int64_t(query) * k + slot;
    if (key != kNoNeighbor) {
      index[at] = near_index(key) - points.origin(cloud), distance[at] = ieee_root(distance_of(key));
    } else if (padded) {
      index[at] = points.clouds.begin(cloud), distance[at] = kPaddedDistance;
    } else {
      index[at] = -1, distance[at] = kInfinity;
    }
  }
};

struct Farthest {
  Input points;
  Clouds samples;
  int* index;

  RK_HD void write(int cloud, int sample, uint32_t row) const { index[sample] = row - points.origin(cloud); }

  // What fills a cloud's samples once all its points are at distance zero from the first `picked`.
  RK_HD int filler(int cloud, int picked) const {
    return picked ? index[samples.begin(cloud)] : points.clouds.begin(cloud) - points.origin(cloud);
  }
};

// For each of `tables` tables of features, `lists` lists of `k` entries that each name a row of it.
struct Grouping {
  const int* index;
  int tables, rows, channels;
  int64_t lists, k;

  RK_HD int64_t entries() const { return tables * lists * k; }
  RK_HD int64_t table_values() const { return int64_t(tables) * rows * channels; }
  // An entry that names none gets zeros, and passes no gradient.
  RK_HD bool names_a_row(int entry) const { return unsigned(entry) < unsigned(rows); }
};

template <class Backend>
struct Kernels {
  Device device;

  // The searches return the bytes of workspace that they need, and given none do no more.
  size_t knn(const Knn& op, void* workspace) const;
  size_t farthest(const Farthest& op, void* workspace) const;

  // Grouping's workspace is null if it needs no bytes.
  size_t grouping_bytes(const Grouping& op) const;
  // Returns whether every entry is at least `least` and under `rows`. For CUDA, `flag` is a word of
  // page-locked host memory.
  bool gather(const Grouping& op, int least, const float* features, float* grouped, void* workspace,
              int* flag) const;
  void scatter(const Grouping& op, const float* grad_grouped, float* grad_features, void* workspace,
               void* sums) const;
};

}  // namespace rk::pointops

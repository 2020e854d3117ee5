// The point ops: k-nearest neighbours (kNN), farthest point sampling (FPS) and grouping. Their arguments and
// entry points.
#pragma once

#include "pointops/clouds.h"

namespace rk::pointops {

struct PointClouds {
  const float* positions;  // (total, 3)
  Clouds clouds;

  // Indices count from the start of the array in packed clouds, and from the cloud's own in a batch.
  RK_HD int index_base(int cloud) const { return clouds.ends ? 0 : clouds.begin(cloud); }
};

// A kNN search, and where its results go.
struct Knn {
  // The pointops library's distance for a slot that the cloud cannot fill, beside the cloud's first index.
  static constexpr float kPaddedDistance = 1e5f;

  PointClouds points, queries;
  bool self_query;  // the queries are the points
  int k;
  bool padded;  // unfilled slots get the pointops library's padding, in place of -1 and infinity
  int* index;   // (queries, k)
  float* distance;

  RK_HD void write(int cloud, int query, int slot, Key key) const {
    const int64_t offset = int64_t(query) * k + slot;
    if (key != kNoNeighbor) {
      index[offset] = near_index(key) - points.index_base(cloud);
      distance[offset] = ieee_sqrt(key_distance(key));
    } else if (padded) {
      index[offset] = points.clouds.begin(cloud), distance[offset] = kPaddedDistance;
    } else {
      index[offset] = -1, distance[offset] = kInfinity;
    }
  }
};

// A farthest point sampling, and where its results go.
struct Fps {
  PointClouds points;
  Clouds samples;  // how many to take from each cloud
  int* index;

  RK_HD void write(int cloud, int sample, uint32_t row) const {
    index[sample] = row - points.index_base(cloud);
  }

  // The index that pads a cloud's samples once all its points are at distance zero from the first `picked`.
  RK_HD int padding_index(int cloud, int picked) const {
    return picked ? index[samples.begin(cloud)] : points.clouds.begin(cloud) - points.index_base(cloud);
  }
};

// A grouping: each of `tables` feature tables has `lists` neighbour lists, of `k` row indices each.
struct Grouping {
  const int* index;
  int tables, rows, channels;
  int64_t lists, k;

  RK_HD int64_t entries() const { return tables * lists * k; }
  RK_HD int64_t table_values() const { return int64_t(tables) * rows * channels; }
  // An entry that is not a valid row gets zeros, and passes no gradient.
  RK_HD bool is_valid_row(int entry) const { return unsigned(entry) < unsigned(rows); }
};

template <class Backend>
struct Kernels {
  Device device;

  // The searches return the bytes of workspace that they need. With a null workspace they do nothing else.
  size_t knn(const Knn& op, void* workspace) const;
  size_t farthest_point_sample(const Fps& op, void* workspace) const;

  // Grouping's workspace is null if it needs no bytes.
  size_t grouping_bytes(const Grouping& op) const;
  // Grouping's forward pass. Returns whether every entry is at least `min_index` and under `rows`. For CUDA,
  // `flag` is a word of pinned host memory.
  bool gather(const Grouping& op, int min_index, const float* features, float* grouped, void* workspace,
              int* flag) const;
  // Grouping's backward pass, which overwrites `grad_features`.
  void scatter(const Grouping& op, const float* grad_grouped, float* grad_features, void* workspace,
               void* accumulators) const;
};

}  // namespace rk::pointops

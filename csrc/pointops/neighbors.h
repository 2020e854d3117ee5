// The point ops in any dimension: kNN by the L1 or L2 norm, ball query, the distances to the neighbours that
// those find, and farthest point sampling. Their arguments and entry points. A batch's clouds have one size.
#pragma once

#include "pointops/metric.h"
#include "pointops/op.h"

namespace rk::pointops {

// A kNN search or a ball query, and where its results go.
//
// In 3D a kNN search takes the k-d tree. A ball query starts by brute force, which ends at the k-th hit and
// so is the faster for a crowded ball. In a large cloud it leaves the queries with few hits to the tree.
struct NeighborSearch {
  static constexpr int kEmpty = -1, kLeftToTree = -2;  // in a slot
  static constexpr int kMaxSizeWithoutTree = 2048;

  PointClouds points, queries;  // with `dims` coordinates to a row
  bool self_query;              // the queries are the points
  int dims, k;
  Metric metric;
  int* index;  // (queries, k), with kEmpty in the slots that cannot be filled

  RK_HD bool uses_tree() const {
    return dims == 3 && (!metric.ball || points.clouds.max_size > kMaxSizeWithoutTree);
  }
  RK_HD bool uses_brute_force() const { return metric.ball || !uses_tree(); }

  // The points that brute force may scan for each hit. If a fraction f of N points is in the ball, it scans k
  // / f of them and the tree some k f N, which is as many at 1 / f = √N.
  int points_per_hit() const {
    return uses_tree() ? int(std::sqrt(points.clouds.max_size)) : points.clouds.max_size;
  }

  RK_HD bool is_answered(int query) const { return metric.ball && slots(query)[k - 1] != kLeftToTree; }

  RK_HD int* slots(int query) const { return index + int64_t(query) * k; }
  RK_HD void write(int cloud, int query, int slot, Key key) const {
    slots(query)[slot] = key == kNoNeighbor ? kEmpty : int(near_index(key)) - points.index_base(cloud);
  }
};

// A farthest point sampling by brute force, and where its results go.
struct BruteForceFps {
  PointClouds points;  // with `dims` coordinates to a row
  int dims, count;
  int* index;  // (clouds, count)
};

// Each query's distances to k points of its cloud. An index that is not a row of it has the distance zero.
struct NeighborDistances {
  PointClouds points, queries;  // with `dims` coordinates to a row
  const int* index;             // (queries, k)
  int dims, k, norm;
};

template <class Backend>
struct NeighborKernels {
  Device device;

  // These three return the bytes of workspace that they need. With a null workspace they do nothing else.
  size_t tree_search(const NeighborSearch& op, void* workspace) const;
  size_t brute_force_search(const NeighborSearch& op, void* workspace) const;
  size_t farthest_point_sample(const BruteForceFps& op, void* workspace) const;

  void distances(const NeighborDistances& op, float* distance) const;
  // Writes the gradients of the queries, and of each one's neighbours as (queries, k, dims). Either may be
  // null.
  void distances_backward(const NeighborDistances& op, const float* grad_distance, float* grad_queries,
                          float* grad_neighbors) const;
};

}  // namespace rk::pointops

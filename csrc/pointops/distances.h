// The distances from queries to their neighbours, and their gradients, for the Runners of core/runner.h.
#pragma once

#include "core/runner.h"
#include "pointops/neighbors.h"

namespace rk::pointops {

// The coordinates of the neighbour in a slot, or null if it is empty.
RK_HD const float* neighbor_row(const NeighborDistances& op, int query, int slot) {
  const int size = op.points.clouds.max_size, row = op.index[slot];
  if (unsigned(row) >= unsigned(size)) return nullptr;
  return op.points.positions + (int64_t(query / op.queries.clouds.max_size) * size + row) * op.dims;
}

// Runs for each slot of each query.
struct DistancesForward {
  NeighborDistances op;
  float* distance;

  RK_HD void operator()(int slot) const {
    const int query = slot / op.k;
    const float* from = op.queries.positions + int64_t(query) * op.dims;
    float sum = 0.f;
    if (const float* to = neighbor_row(op, query, slot)) {
      for (int axis = 0; axis < op.dims; ++axis) sum = add_axis(op.norm, sum, to[axis] - from[axis]);
    }
    distance[slot] = sum;
  }
};

// Runs for each coordinate of each query.
struct DistancesBackward {
  NeighborDistances op;
  const float* grad_distance;
  float *grad_queries, *grad_neighbors;

  RK_HD void operator()(int coordinate) const {
    const int query = coordinate / op.dims, axis = coordinate % op.dims;
    const float from = op.queries.positions[coordinate];
    float sum = 0.f;
    for (int slot = query * op.k; slot < (query + 1) * op.k; ++slot) {
      const float* to = neighbor_row(op, query, slot);
      const float grad = to ? add_axis_vjp(op.norm, to[axis] - from, grad_distance[slot]) : 0.f;
      if (grad_neighbors) grad_neighbors[int64_t(slot) * op.dims + axis] = grad;
      sum -= grad;
    }
    if (grad_queries) grad_queries[coordinate] = sum;
  }
};

template <class Backend>
void NeighborKernels<Backend>::distances(const NeighborDistances& op, float* distance) const {
  RunnerFor<Backend>(device, op.dims)
      .for_each(op.queries.clouds.total * op.k, DistancesForward{op, distance});
}

template <class Backend>
void NeighborKernels<Backend>::distances_backward(const NeighborDistances& op, const float* grad_distance,
                                                  float* grad_queries, float* grad_neighbors) const {
  RunnerFor<Backend>(device, op.k)
      .for_each(op.queries.clouds.total * op.dims,
                DistancesBackward{op, grad_distance, grad_queries, grad_neighbors});
}

}  // namespace rk::pointops

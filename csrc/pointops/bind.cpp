// Python bindings of the point ops: kNN, ball query, farthest point sampling and grouping.
#include "core/bind.h"

#include <nanobind/stl/tuple.h>

#include "core/accumulate.h"
#include "pointops/neighbors.h"
#include "pointops/op.h"

namespace rk::pointops {
namespace {

// The sizes of a batch of clouds: (ends, count, total, max_size). Python has checked that the ends rise to
// the total, by at most max_size at a time.
using CloudSizes = std::tuple<OptionalArray<const int>, int, int, int>;

Clouds checked_clouds(const CloudSizes& sizes, const Device& device) {
  const auto& [ends, count, total, max_size] = sizes;
  if (count < 1 || max_size < 0 || max_size > total || (!ends && int64_t(count) * max_size != total)) {
    throw std::invalid_argument("clouds: the sizes do not add up");
  }
  return {checked_data(ends, count, device, "ends"), count, total, max_size};
}

PointClouds checked_points(const FloatInput& positions, const CloudSizes& sizes, const Device& device) {
  const Clouds clouds = checked_clouds(sizes, device);
  return {checked_data(positions, size_t(clouds.total) * 3, device, "positions"), clouds};
}

// Calls run(memory) in a workspace from `allocate(bytes)`. It is never empty, since null asks for the size.
template <class Run>
void run_with_workspace(const Device& device, const nb::callable& allocate, const Run& run) {
  const size_t bytes = run(nullptr) + 1;
  const auto workspace = nb::cast<Workspace>(allocate(bytes));
  void* memory = checked_data(workspace, bytes, device, "workspace");
  const nb::gil_scoped_release unlocked;
  run(memory);
}

void knn(const Device& device, FloatInput points, const CloudSizes& point_sizes, OptionalInput queries,
         const CloudSizes& query_sizes, int k, bool padded, Array<int> index, Array<float> distance,
         const nb::callable& allocate) {
  const PointClouds point_clouds = checked_points(points, point_sizes, device);
  const PointClouds query_clouds = queries ? checked_points(*queries, query_sizes, device) : point_clouds;
  if (query_clouds.clouds.count != point_clouds.clouds.count)
    throw std::invalid_argument("queries: another number of clouds");
  const size_t slots = size_t(query_clouds.clouds.total) * k;
  const Knn op = {point_clouds,
                  query_clouds,
                  !queries,
                  k,
                  padded,
                  checked_data(index, slots, device, "index"),
                  checked_data(distance, slots, device, "distance")};
  run_with_workspace(device, allocate, [&](void* memory) {
    return dispatch<Kernels>(device, [&](auto backend) { return backend.knn(op, memory); });
  });
}

void farthest_point_sample(const Device& device, FloatInput points, const CloudSizes& point_sizes,
                           const CloudSizes& sample_sizes, Array<int> index, const nb::callable& allocate) {
  const Clouds samples = checked_clouds(sample_sizes, device);
  const Fps op = {checked_points(points, point_sizes, device), samples,
                  checked_data(index, samples.total, device, "index")};
  if (samples.count != op.points.clouds.count)
    throw std::invalid_argument("samples: another number of clouds");
  run_with_workspace(device, allocate, [&](void* memory) {
    return dispatch<Kernels>(device, [&](auto backend) { return backend.farthest_point_sample(op, memory); });
  });
}

// A batch of clouds of one size, as (clouds, size, dims).
using CloudBatch = nb::ndarray<const float, nb::ndim<3>, nb::c_contig>;

// The ops in any dimension count rows, padded to tiles of 32, and slots and coordinates in 32 bits.
int checked_count(size_t count, const char* name) {
  if (count > size_t(std::numeric_limits<int>::max() - (1 << 15)))
    throw std::invalid_argument(std::string(name) + ": too many for one call; split the batch");
  return int(count);
}

PointClouds checked_batch(const CloudBatch& batch, const CloudBatch& like, const Device& device) {
  if (batch.size() == 0 || batch.shape(0) != like.shape(0) || batch.shape(2) != like.shape(2))
    throw std::invalid_argument("clouds: empty, or of another batch size or dimension");
  checked_count(batch.shape(0) * (batch.shape(1) + 31), "points");
  const int count = int(batch.shape(0)), size = int(batch.shape(1));
  return {checked_data(batch, batch.size(), device, "positions"), {nullptr, count, count * size, size}};
}

// A ball query if there is a radius, and otherwise a kNN search.
void find_neighbors(const Device& device, CloudBatch points, CloudBatch queries, int k, int norm,
                    std::optional<float> radius, Array<int> index, const nb::callable& allocate) {
  if (k < 1) throw std::invalid_argument("k: expected at least 1");
  const PointClouds query_clouds = checked_batch(queries, points, device);
  const NeighborSearch op = {checked_batch(points, points, device),
                             query_clouds,
                             queries.data() == points.data() && queries.size() == points.size(),
                             int(points.shape(2)),
                             k,
                             {norm, radius.has_value(), radius ? *radius * *radius : 0.f},
                             checked_data(index, size_t(query_clouds.clouds.total) * k, device, "index")};
  run_with_workspace(device, allocate, [&](void* memory) {
    return dispatch<NeighborKernels>(device, [&](auto backend) {
      const size_t bytes = op.uses_brute_force() ? backend.brute_force_search(op, memory) : 0;
      return vmax(bytes, op.uses_tree() ? backend.tree_search(op, memory) : 0);
    });
  });
}

void brute_force_fps(const Device& device, CloudBatch points, int count, Array<int> index,
                     const nb::callable& allocate) {
  const BruteForceFps op = {checked_batch(points, points, device), int(points.shape(2)), count,
                            checked_data(index, points.shape(0) * count, device, "index")};
  run_with_workspace(device, allocate, [&](void* memory) {
    return dispatch<NeighborKernels>(device,
                                     [&](auto backend) { return backend.farthest_point_sample(op, memory); });
  });
}

NeighborDistances checked_neighbors(const CloudBatch& points, const CloudBatch& queries,
                                    const Array<const int>& index, int k, int norm, const Device& device) {
  const PointClouds query_clouds = checked_batch(queries, points, device);
  const int slots = checked_count(size_t(query_clouds.clouds.total) * k, "neighbours");
  checked_count(queries.size(), "coordinates");
  return {checked_batch(points, points, device),
          query_clouds,
          checked_data(index, slots, device, "index"),
          int(points.shape(2)),
          k,
          norm};
}

void neighbor_distances(const Device& device, CloudBatch points, CloudBatch queries, Array<const int> index,
                        int k, int norm, Array<float> distance) {
  const NeighborDistances op = checked_neighbors(points, queries, index, k, norm, device);
  float* output = checked_data(distance, size_t(op.queries.clouds.total) * k, device, "distance");
  dispatch<NeighborKernels>(device, [&](auto backend) { backend.distances(op, output); });
}

void neighbor_distances_backward(const Device& device, CloudBatch points, CloudBatch queries,
                                 Array<const int> index, int k, int norm, FloatInput grad_distance,
                                 OptionalOutput grad_queries, OptionalOutput grad_neighbors) {
  const NeighborDistances op = checked_neighbors(points, queries, index, k, norm, device);
  const float* grad =
      checked_data(grad_distance, size_t(op.queries.clouds.total) * k, device, "grad_distance");
  float* of_queries = checked_data(grad_queries, queries.size(), device, "grad_queries");
  float* of_neighbors = checked_data(grad_neighbors, queries.size() * k, device, "grad_neighbors");
  dispatch<NeighborKernels>(
      device, [&](auto backend) { backend.distances_backward(op, grad, of_queries, of_neighbors); });
}

// One call of grouping. It holds its index, so the pointer stays valid while it lives.
class Grouper {
 public:
  Grouper(const Device& device, Array<const int> index, int tables, int rows, int channels, int64_t lists,
          int64_t k)
      : device_(device),
        index_(index),
        op_{checked_data(index, tables * lists * k, device, "index"), tables, rows, channels, lists, k} {
    bytes_ = dispatch<Kernels>(device, [&](auto backend) { return backend.grouping_bytes(op_); });
  }

  size_t workspace_bytes() const { return bytes_; }
  size_t accumulator_bytes() const { return rk::accumulator_bytes(device_, op_.table_values()); }

  // `flag`, a word of pinned host memory, is needed on CUDA alone.
  bool forward(std::optional<Workspace> workspace, FloatInput features, int min_index, Array<float> grouped,
               OptionalArray<int> flag) const {
    const float* source = checked_data(features, op_.table_values(), device_, "features");
    float* destination = checked_data(grouped, op_.entries() * op_.channels, device_, "grouped");
    void* memory = checked_scratch(workspace, bytes_, device_);
    int* host_flag = device_.is_cuda() ? checked_data(flag.value(), 1, kHost, "flag") : nullptr;
    return dispatch<Kernels>(device_, [&](auto backend) {
      return backend.gather(op_, min_index, source, destination, memory, host_flag);
    });
  }

  void backward(std::optional<Workspace> workspace, std::optional<Workspace> accumulators,
                FloatInput grad_grouped, Array<float> grad_features) const {
    const float* source = checked_data(grad_grouped, op_.entries() * op_.channels, device_, "grad_grouped");
    float* destination = checked_data(grad_features, op_.table_values(), device_, "grad_features");
    void* memory = checked_scratch(workspace, bytes_, device_);
    void* accumulator_memory = checked_scratch(accumulators, accumulator_bytes(), device_);
    dispatch<Kernels>(device_, [&](auto backend) {
      backend.scatter(op_, source, destination, memory, accumulator_memory);
    });
  }

 private:
  static constexpr Device kHost = {-1, 0, 1};

  Device device_;
  Array<const int> index_;
  Grouping op_;
  size_t bytes_;
};

}  // namespace

void bind(nb::module_ module) {
  using namespace nb::literals;
  module.def(
      "knn", knn, "device"_a, "points"_a, "point_sizes"_a, "queries"_a, "query_sizes"_a, "k"_a, "padded"_a,
      "index"_a, "distance"_a, "allocate"_a,
      "Writes each query's k nearest points to index and distance, (queries, k); None is a self-query.");
  module.def(
      "farthest_point_sample", farthest_point_sample, "device"_a, "points"_a, "point_sizes"_a,
      "sample_sizes"_a, "index"_a, "allocate"_a,
      "Writes each cloud's farthest point samples to index. Sizes are (ends, count, total, max_size).");
  module.def("find_neighbors", find_neighbors, "device"_a, "points"_a, "queries"_a, "k"_a, "norm"_a,
             "radius"_a, "index"_a, "allocate"_a,
             "Writes each query's k nearest points to index, or with a radius the first k inside it.");
  module.def("brute_force_fps", brute_force_fps, "device"_a, "points"_a, "count"_a, "index"_a, "allocate"_a,
             "Writes the farthest point samples of (clouds, size, dims) to index, (clouds, count).");
  module.def("neighbor_distances", neighbor_distances, "device"_a, "points"_a, "queries"_a, "index"_a, "k"_a,
             "norm"_a, "distance"_a, ReleaseGil(),
             "Writes the L1 or squared L2 distance from each query to the k points of its index.");
  module.def("neighbor_distances_backward", neighbor_distances_backward, "device"_a, "points"_a, "queries"_a,
             "index"_a, "k"_a, "norm"_a, "grad_distance"_a, "grad_queries"_a, "grad_neighbors"_a,
             ReleaseGil(),
             "Writes the gradients of the queries, and of their neighbours as (queries, k, dims).");
  nb::class_<Grouper>(module, "Grouper", "One call of grouping: a gather of feature rows by neighbour index.")
      .def(nb::init<const Device&, Array<const int>, int, int, int, int64_t, int64_t>(), "device"_a,
           "index"_a, "tables"_a, "rows"_a, "channels"_a, "lists"_a, "k"_a,
           "Takes an int32 index (tables, lists, k) into features (tables, rows, channels).")
      .def("workspace_bytes", &Grouper::workspace_bytes,
           "Returns the bytes of `workspace`, which may be None if that is 0.")
      .def("accumulator_bytes", &Grouper::accumulator_bytes,
           "Returns the bytes of `accumulators`, which may be None if that is 0.")
      .def(
          "forward", &Grouper::forward, "workspace"_a, "features"_a, "min_index"_a, "grouped"_a, "flag"_a,
          ReleaseGil(),
          "Writes grouped (tables, lists, k, channels). Returns whether every index is in [min_index, rows).")
      .def("backward", &Grouper::backward, "workspace"_a, "accumulators"_a, "grad_grouped"_a,
           "grad_features"_a, ReleaseGil(),
           "Overwrites `grad_features` with the scatter-added `grad_grouped`.");
}

}  // namespace rk::pointops

// Python bindings of the point ops: kNN, farthest point sampling and grouping.
#include "core/bind.h"

#include <nanobind/stl/tuple.h>

#include "core/accumulate.h"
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

#include "core/bind.h"

#include <nanobind/stl/tuple.h>

#include "core/accumulate.h"
#include "pointops/op.h"

namespace rk::pointops {
namespace {

// (ends, count, total, largest). Python has checked that the ends rise to the total, by at most the largest.
using Layout = std::tuple<OptionalArray<const int>, int, int, int>;

Clouds clouds_of(const Layout& layout, const Device& device) {
  const auto& [ends, count, total, largest] = layout;
  if (count < 1 || largest < 0 || largest > total || (!ends && int64_t(count) * largest != total)) {
    throw std::invalid_argument("clouds: the sizes do not add up");
  }
  return {checked_data(ends, count, device, "ends"), count, total, largest};
}

Input input_of(const FloatInput& positions, const Layout& layout, const Device& device) {
  const Clouds clouds = clouds_of(layout, device);
  return {checked_data(positions, size_t(clouds.total) * 3, device, "positions"), clouds};
}

// `allocate(bytes)` gives the workspace, which is never empty, since a null one asks for the size.
template <class Run>
void run_with_workspace(const Device& device, const nb::callable& allocate, const Run& run) {
  const size_t bytes = run(nullptr) + 1;
  const auto workspace = nb::cast<Workspace>(allocate(bytes));
  void* memory = checked_data(workspace, bytes, device, "workspace");
  const nb::gil_scoped_release unlocked;
  run(memory);
}

void knn(const Device& device, FloatInput points, const Layout& of_points, OptionalInput queries,
         const Layout& of_queries, int k, bool padded, Array<int> index, Array<float> distance,
         const nb::callable& allocate) {
  const Input cloud = input_of(points, of_points, device);
  const Input asking = queries ? input_of(*queries, of_queries, device) : cloud;
  if (asking.clouds.count != cloud.clouds.count)
    throw std::invalid_argument("queries: another number of clouds");
  const size_t slots = size_t(asking.clouds.total) * k;
  const Knn op = {cloud,
                  asking,
                  !queries,
                  k,
                  padded,
                  checked_data(index, slots, device, "index"),
                  checked_data(distance, slots, device, "distance")};
  run_with_workspace(device, allocate, [&](void* memory) {
    return dispatch<Kernels>(device, [&](auto backend) { return backend.knn(op, memory); });
  });
}

void farthest(const Device& device, FloatInput points, const Layout& of_points, const Layout& of_samples,
              Array<int> index, const nb::callable& allocate) {
  const Clouds samples = clouds_of(of_samples, device);
  const Farthest op = {input_of(points, of_points, device), samples,
                       checked_data(index, samples.total, device, "index")};
  if (samples.count != op.points.clouds.count)
    throw std::invalid_argument("samples: another number of clouds");
  run_with_workspace(device, allocate, [&](void* memory) {
    return dispatch<Kernels>(device, [&](auto backend) { return backend.farthest(op, memory); });
  });
}

// One call of grouping. It holds its index, so the pointer stays good while it lives.
class Group {
 public:
  Group(const Device& device, Array<const int> index, int tables, int rows, int channels, int64_t lists,
        int64_t k)
      : device_(device),
        index_(index),
        op_{checked_data(index, tables * lists * k, device, "index"), tables, rows, channels, lists, k} {
    bytes_ = dispatch<Kernels>(device, [&](auto backend) { return backend.grouping_bytes(op_); });
  }

  size_t bytes() const { return bytes_; }
  size_t accumulator_bytes() const { return rk::accumulator_bytes(device_, op_.table_values()); }

  // `flag` is needed on CUDA alone.
  bool forward(std::optional<Workspace> workspace, FloatInput features, int least, Array<float> grouped,
               OptionalArray<int> flag) const {
    const float* from = checked_data(features, op_.table_values(), device_, "features");
    float* to = checked_data(grouped, op_.entries() * op_.channels, device_, "grouped");
    void* work = checked_scratch(workspace, bytes_, device_);
    int* word = device_.is_cuda() ? checked_data(flag.value(), 1, kHost, "flag") : nullptr;
    return dispatch<Kernels>(device_,
                             [&](auto backend) { return backend.gather(op_, least, from, to, work, word); });
  }

  void backward(std::optional<Workspace> workspace, std::optional<Workspace> sums, FloatInput grad_grouped,
                Array<float> grad_features) const {
    const float* from = checked_data(grad_grouped, op_.entries() * op_.channels, device_, "grad_grouped");
    float* to = checked_data(grad_features, op_.table_values(), device_, "grad_features");
    void* work = checked_scratch(workspace, bytes_, device_);
    void* units = checked_scratch(sums, accumulator_bytes(), device_);
    dispatch<Kernels>(device_, [&](auto backend) { backend.scatter(op_, from, to, work, units); });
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
  module.def("knn", knn);
  module.def("farthest", farthest);
  nb::class_<Group>(module, "Group")
      .def(nb::init<const Device&, Array<const int>, int, int, int, int64_t, int64_t>())
      .def("bytes", &Group::bytes)
      .def("sums_bytes", &Group::accumulator_bytes)
      .def("forward", &Group::forward, ReleaseGil())
      .def("backward", &Group::backward, ReleaseGil());
}

}  // namespace rk::pointops

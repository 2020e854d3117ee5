// The hash grid, as Python sees it.
#include "core/bind.h"

#include <nanobind/stl/vector.h>

#include "core/accumulate.h"
#include "hashgrid/op.h"

namespace rk::hashgrid {
namespace {

// It holds its arrays, so the pointers stay good while it lives.
class Call {
 public:
  Call(const Device& device, FloatInput x, FloatInput tables, int batch, int points, int dimensions,
       int channels, bool one_table, const std::vector<int>& offsets, double growth, double base_resolution,
       bool tiled)
      : device_(device), held_{x, tables} {
    for (size_t k = 0; k + 1 < offsets.size(); ++k) {
      if (offsets[k] < 0 || offsets[k + 1] <= offsets[k]) throw std::invalid_argument("offsets: must rise");
      levels_.push_back(level_of(int(k), offsets[k], offsets[k + 1] - offsets[k], dimensions, growth,
                                 base_resolution, tiled));
    }
    const size_t table = size_t(offsets.at(offsets.size() - 1)) * channels, rows = size_t(batch) * points;
    const size_t table_values = one_table ? table : table * batch;
    x_size_ = rows * dimensions;
    features_size_ = rows * levels_.size() * channels;
    in_ = {batch,
           points,
           dimensions,
           channels,
           checked_data(x, x_size_, device, "x"),
           checked_data(tables, table_values, device, "table"),
           one_table ? 0 : table,
           table_values,
           levels_};
  }
  Call(const Call&) = delete;

  void forward(Array<float> features) const {
    float* result = checked_data(features, features_size_, device_, "features");
    dispatch<Kernels>(device_, [&](auto backend) { backend.forward(in_, result); });
  }

  // Only the tables' gradient needs any.
  size_t backward_bytes() const { return accumulator_bytes(device_, in_.table_values); }

  void backward(std::optional<Workspace> scratch, FloatInput features, OptionalOutput x,
                OptionalOutput tables) const {
    const Gradients grad = {checked_data(features, features_size_, device_, "grad_features"),
                            checked_data(x, x_size_, device_, "grad_x"),
                            checked_data(tables, in_.table_values, device_, "grad_table")};
    void* spare = checked_scratch(scratch, tables ? backward_bytes() : 0, device_);
    dispatch<Kernels>(device_, [&](auto backend) { backend.backward(in_, spare, grad); });
  }

 private:
  Device device_;
  FloatInput held_[2];
  std::vector<Level> levels_;
  size_t x_size_, features_size_;
  Inputs in_;
};

}  // namespace

void bind(nb::module_ module) {
  module.def("vertices", [](int level, double growth, double base_resolution) {
    return vertices_of(scale_of(level, growth, base_resolution));
  });
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Device&, FloatInput, FloatInput, int, int, int, int, bool, const std::vector<int>&,
                    double, double, bool>())
      .def("forward", &Call::forward, ReleaseGil())
      .def("backward_bytes", &Call::backward_bytes)
      .def("backward", &Call::backward, ReleaseGil());
}

}  // namespace rk::hashgrid

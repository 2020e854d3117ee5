// Python bindings of the multiresolution hash encoding.
#include "core/bind.h"

#include <nanobind/stl/vector.h>

#include "core/accumulate.h"
#include "hashgrid/op.h"

namespace rk::hashgrid {
namespace {

// One call of the hash encoding. It holds its arrays, so the pointers stay valid while it lives.
class Encoder {
 public:
  Encoder(const Device& device, FloatInput x, FloatInput tables, int batch, int points, int dimensions,
          int channels, bool shared_table, const std::vector<int>& offsets, double per_level_scale,
          double base_resolution, bool tiled)
      : device_(device), arrays_{x, tables} {
    for (size_t k = 0; k + 1 < offsets.size(); ++k) {
      if (offsets[k] < 0 || offsets[k + 1] <= offsets[k]) throw std::invalid_argument("offsets: must rise");
      levels_.push_back(make_level(int(k), offsets[k], offsets[k + 1] - offsets[k], dimensions,
                                   per_level_scale, base_resolution, tiled));
    }
    const size_t table = size_t(offsets.at(offsets.size() - 1)) * channels, rows = size_t(batch) * points;
    const size_t table_values = shared_table ? table : table * batch;
    x_size_ = rows * dimensions;
    features_size_ = rows * levels_.size() * channels;
    in_ = {batch,
           points,
           dimensions,
           channels,
           checked_data(x, x_size_, device, "x"),
           checked_data(tables, table_values, device, "table"),
           shared_table ? 0 : table,
           table_values,
           levels_};
  }
  Encoder(const Encoder&) = delete;

  void forward(Array<float> features) const {
    float* result = checked_data(features, features_size_, device_, "features");
    dispatch<Kernels>(device_, [&](auto backend) { backend.forward(in_, result); });
  }

  // The backward pass's scratch, which only the tables' gradient needs.
  size_t backward_bytes() const { return accumulator_bytes(device_, in_.table_values); }

  void backward(std::optional<Workspace> scratch, FloatInput grad_features, OptionalOutput grad_x,
                OptionalOutput grad_tables) const {
    const Gradients grad = {checked_data(grad_features, features_size_, device_, "grad_features"),
                            checked_data(grad_x, x_size_, device_, "grad_x"),
                            checked_data(grad_tables, in_.table_values, device_, "grad_table")};
    void* memory = checked_scratch(scratch, grad_tables ? backward_bytes() : 0, device_);
    dispatch<Kernels>(device_, [&](auto backend) { backend.backward(in_, memory, grad); });
  }

 private:
  Device device_;
  FloatInput arrays_[2];
  std::vector<Level> levels_;
  size_t x_size_, features_size_;
  Inputs in_;
};

}  // namespace

void bind(nb::module_ module) {
  using namespace nb::literals;
  module.def(
      "level_resolution",
      [](int level, double per_level_scale, double base_resolution) {
        return level_resolution(level_scale(level, per_level_scale, base_resolution));
      },
      "level"_a, "per_level_scale"_a, "base_resolution"_a,
      "Returns the number of grid vertices along each axis of a level, as a float.");
  nb::class_<Encoder>(module, "Encoder",
                      "One call of the multiresolution hash encoding, which holds its input arrays.")
      .def(
          nb::init<const Device&, FloatInput, FloatInput, int, int, int, int, bool, const std::vector<int>&,
                   double, double, bool>(),
          "device"_a, "x"_a, "tables"_a, "batch"_a, "points"_a, "dimensions"_a, "channels"_a,
          "shared_table"_a, "offsets"_a, "per_level_scale"_a, "base_resolution"_a, "tiled"_a,
          "Takes x (batch, points, dimensions), tables ([batch,] rows, channels) and levels + 1 row offsets.")
      .def("forward", &Encoder::forward, "features"_a, ReleaseGil(),
           "Writes the features, (batch, points, levels * channels).")
      .def("backward_bytes", &Encoder::backward_bytes,
           "Returns the bytes of `scratch` that `grad_tables` needs.")
      .def("backward", &Encoder::backward, "scratch"_a, "grad_features"_a, "grad_x"_a, "grad_tables"_a,
           ReleaseGil(), "Writes `grad_x` and adds to the zeroed `grad_tables`; either may be None.");
}

}  // namespace rk::hashgrid

// Python bindings of the multiresolution hash encoding.
#include "core/bind.h"

#include <nanobind/stl/vector.h>

#include "core/accumulate.h"
#include "core/half_bind.h"
#include "hashgrid/op.h"

namespace rk::hashgrid {
namespace {

// One call of the hash encoding. It holds its arrays, so the pointers stay valid while it lives.
class Encoder {
 public:
  Encoder(const Device& device, FloatInput x, OptionalInput directions, int batch, int points, int dimensions,
          int channels, bool shared_table, const std::vector<int>& offsets, double per_level_scale,
          double base_resolution, bool tiled)
      : device_(device), x_(x), directions_(directions) {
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
           checked_data(directions, x_size_, device, "directions"),
           shared_table ? 0 : table,
           table_values,
           levels_};
  }
  Encoder(const Encoder&) = delete;

  void forward(StoredInput tables, Array<float> features) const {
    const Tables values = checked_tables(tables);
    float* result = checked_data(features, features_size_, device_, "features");
    dispatch<Kernels>(device_, [&](auto backend) { backend.forward(in_, values, result); });
  }

  void backward_points(StoredInput tables, FloatInput grad_features, Array<float> grad_x) const {
    const Tables values = checked_tables(tables);
    const float* grad = checked_data(grad_features, features_size_, device_, "grad_features");
    float* result = checked_data(grad_x, x_size_, device_, "grad_x");
    dispatch<Kernels>(device_, [&](auto backend) { backend.backward_points(in_, values, grad, result); });
  }

  size_t scratch_bytes() const { return accumulator_bytes(device_, in_.table_values); }

  void backward_tables(std::optional<Workspace> scratch, FloatInput grad_features,
                       Array<float> grad_tables) const {
    const float* grad = checked_data(grad_features, features_size_, device_, "grad_features");
    float* result = checked_data(grad_tables, in_.table_values, device_, "grad_table");
    if (!in_.table_values) return;  // an empty batch
    void* memory = checked_scratch(scratch, scratch_bytes(), device_);
    dispatch<Kernels>(device_, [&](auto backend) { backend.backward_tables(in_, memory, grad, result); });
  }

 private:
  Tables checked_tables(const StoredInput& tables) const {
    return {checked_data(tables, in_.table_values, device_, "table"), storage_type(tables, "table")};
  }

  Device device_;
  FloatInput x_;
  OptionalInput directions_;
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
      .def(nb::init<const Device&, FloatInput, OptionalInput, int, int, int, int, bool,
                    const std::vector<int>&, double, double, bool>(),
           "device"_a, "x"_a, "directions"_a, "batch"_a, "points"_a, "dimensions"_a, "channels"_a,
           "shared_table"_a, "offsets"_a, "per_level_scale"_a, "base_resolution"_a, "tiled"_a,
           "Takes x and optional directions, (batch, points, dimensions), and levels + 1 row offsets. "
           "With directions, each result is differentiated along them.")
      .def("forward", &Encoder::forward, "tables"_a, "features"_a, ReleaseGil(),
           "Writes the features, (batch, points, levels * channels), of tables ([batch,] rows, channels).")
      .def("backward_points", &Encoder::backward_points, "tables"_a, "grad_features"_a, "grad_x"_a,
           ReleaseGil(), "Writes `grad_x`.")
      .def("scratch_bytes", &Encoder::scratch_bytes, "Returns the bytes of `scratch` for `backward_tables`.")
      .def("backward_tables", &Encoder::backward_tables, "scratch"_a, "grad_features"_a, "grad_tables"_a,
           ReleaseGil(), "Adds to the zeroed `grad_tables`, which is float32 for any type of table.");
}

}  // namespace rk::hashgrid

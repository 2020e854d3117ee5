// The hash grid, as Python sees it.
#include "core/bind.h"

#include <nanobind/stl/vector.h>

#include "hashgrid/op.h"

namespace rk::hashgrid {
namespace {

using Values = Array<const float>;
using MaybeResults = std::optional<Array<float>>;

// It holds its arrays, so the pointers stay good while it lives.
class Call {
 public:
  Call(const Device& device, Values x, Values tables, int batch, int points, int dimensions, int channels,
       bool one_table, const std::vector<int>& offsets, double growth, double base_resolution, bool tiled)
      : device_(device), held_{x, tables} {
    for (size_t k = 0; k + 1 < offsets.size(); ++k) {
      if (offsets[k] < 0 || offsets[k + 1] <= offsets[k]) throw std::invalid_argument("offsets: must rise");
      levels_.push_back(level_of(int(k), offsets[k], offsets[k + 1] - offsets[k], dimensions, growth,
                                 base_resolution, tiled));
    }
    const size_t table = size_t(offsets.at(offsets.size() - 1)) * channels, rows = size_t(batch) * points;
    x_size_ = rows * dimensions, tables_size_ = one_table ? table : table * batch;
    features_size_ = rows * levels_.size() * channels;
    in_ = {batch,
           points,
           dimensions,
           channels,
           checked(x, x_size_, device, "x"),
           checked(tables, tables_size_, device, "table"),
           one_table ? 0 : table,
           levels_};
  }
  Call(const Call&) = delete;

  void forward(Array<float> features) const {
    float* result = checked(features, features_size_, device_, "features");
    dispatch(
        device_, [&] { cpu::forward(device_, in_, result); }, [&] { cuda::forward(device_, in_, result); });
  }

  void backward(Values features, MaybeResults x, MaybeResults tables) const {
    const Gradients grad = {checked(features, features_size_, device_, "grad_features"),
                            checked(x, x_size_, device_, "grad_x"),
                            checked(tables, tables_size_, device_, "grad_table")};
    dispatch(
        device_, [&] { cpu::backward(device_, in_, grad); }, [&] { cuda::backward(device_, in_, grad); });
  }

 private:
  Device device_;
  Values held_[2];
  std::vector<Level> levels_;
  size_t x_size_, tables_size_, features_size_;
  Inputs in_;
};

}  // namespace

void bind(nb::module_ module) {
  module.def("vertices", [](int level, double growth, double base_resolution) {
    return vertices_of(scale_of(level, growth, base_resolution));
  });
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Device&, Values, Values, int, int, int, int, bool, const std::vector<int>&, double,
                    double, bool>())
      .def("forward", &Call::forward, WithoutGil())
      .def("backward", &Call::backward, WithoutGil());
}

}  // namespace rk::hashgrid

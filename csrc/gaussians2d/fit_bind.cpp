#include <climits>

#include "core/bind.h"
#include "gaussians2d/fit.h"
#include "gaussians2d/init.h"

namespace rk::gaussians2d {
namespace {

using namespace nb::literals;
using Planes = nb::ndarray<const float, nb::c_contig, nb::ndim<3>>;

// A Fitter, with the arrays that it points into.
class Fit {
 public:
  Fit(const Device& device, FloatInput target, OptionalInput weights, bool deep, const FitSettings& settings,
      int capacity)
      : values_(target), weights_(weights), settings_(settings), capacity_(capacity) {
    if (target.ndim() != 3 || target.shape(0) > kChannelGroup || target.size() == 0 ||
        target.shape(1) * target.shape(2) > INT_MAX) {
      throw std::invalid_argument("target: expected (1 to 4 channels, height, width), under 2^31 pixels");
    }
    target_ = {checked_data(target, 0, device, "target"),
               checked_data(weights, target.shape(1) * target.shape(2), device, "weights"),
               int(target.shape(0)),
               int(target.shape(2)),
               int(target.shape(1)),
               deep};
  }

  size_t workspace_bytes(const Device& device) const {
    Arena arena;
    make(device, arena);
    return arena.used();
  }

  void load(const Device& device, Workspace workspace, Array<float> gaussians, Array<float> moments,
            Array<int> size_classes, int step) {
    const size_t count = size_classes.size(), values = count * (kColor + target_.channels);
    if (count > size_t(capacity_)) throw std::invalid_argument("more Gaussians than the fit has room for");
    Arena arena(checked_data(workspace, workspace_bytes(device), device, "workspace"));
    const FitState state = {checked_data(gaussians, values, device, "gaussians"),
                            checked_data(moments, 2 * values, device, "moments"),
                            checked_data(size_classes, count, device, "size_classes"), int(count), step};
    workspace_ = workspace, gaussians_ = gaussians, moments_ = moments, size_classes_ = size_classes;
    fitter_ = make(device, arena);
    const nb::gil_scoped_release unlocked;
    fitter_->load(device, state);
  }

  void advance(const Device& device, nb::ndarray<const float, nb::c_contig, nb::device::cpu> gains) {
    loaded().advance(device, gains.data(), int(gains.size()));
  }

  void residual(const Device& device, Array<float> out) {
    loaded().residual(device, checked_data(out, values_.size(), device, "out"));
  }

 private:
  std::unique_ptr<Fitter> make(const Device& device, Arena& arena) const {
    return dispatch<FitKernels>(
        device, [&](auto backend) { return backend.make_fitter(arena, target_, settings_, capacity_); });
  }

  Fitter& loaded() {
    if (!fitter_) throw std::logic_error("load() comes first");
    return *fitter_;
  }

  FloatInput values_;
  OptionalInput weights_;
  Workspace workspace_;
  Array<float> gaussians_, moments_;
  Array<int> size_classes_;
  FitTarget target_;
  FitSettings settings_;
  int capacity_;
  std::unique_ptr<Fitter> fitter_;
};

void bear(const Device& device, Array<const int> picked, FloatInput crowding, Planes values,
          Array<float> gaussians, float overlap, float min_sigma, float max_sigma, float gain) {
  const size_t count = picked.size(), channels = values.shape(0);
  run_on<BirthKernels>(device,
                       Births{checked_data(picked, count, device, "picked"),
                              checked_data(crowding, count, device, "crowding"),
                              checked_data(values, 1, device, "values"),
                              int(count),
                              int(channels),
                              int(values.shape(2)),
                              int(values.shape(1)),
                              {overlap, min_sigma, max_sigma, gain},
                              checked_data(gaussians, count * (kColor + channels), device, "gaussians")});
}

void storage_keys(const Device& device, FloatInput gaussians, float cutoff, Array<int> keys) {
  const size_t count = keys.size();
  run_on<BirthKernels>(device, StorageKeys{checked_data(gaussians, count * kColor, device, "gaussians"),
                                           int(count), int(gaussians.size() / vmax(count, size_t(1))), cutoff,
                                           checked_data(keys, count, device, "keys")});
}

}  // namespace

void bind_fit(nb::module_ module) {
  module.attr("scale_per_color") = kScalePerColor;
  module.def("bear", &bear, "device"_a, "picked"_a, "crowding"_a, "values"_a, "gaussians"_a, "overlap"_a,
             "min_sigma"_a, "max_sigma"_a, "gain"_a, ReleaseGil());
  module.def("storage_keys", &storage_keys, ReleaseGil());
  nb::class_<FitSettings>(module, "FitSettings")
      .def(nb::init<float, float, float, float, float, float, float, float, float, float, float>(),
           "shift_rate"_a, "shape_rate"_a, "luma_rate"_a, "chroma_rate"_a, "bold_area"_a,
           "least_color_scale"_a, "beta1"_a, "beta2"_a, "min_sigma"_a, "max_sigma"_a, "cutoff"_a);
  nb::class_<Fit>(module, "Fit")
      .def(nb::init<const Device&, FloatInput, OptionalInput, bool, const FitSettings&, int>(), "device"_a,
           "target"_a, "weights"_a.none(), "deep"_a, "settings"_a, "capacity"_a)
      .def("workspace_bytes", &Fit::workspace_bytes)
      .def("load", &Fit::load)
      .def("advance", &Fit::advance, ReleaseGil())
      .def("residual", &Fit::residual, ReleaseGil());
}

}  // namespace rk::gaussians2d

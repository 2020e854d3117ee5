// Python bindings of the fused fit of 2D Gaussians, and of their initialisation.
#include <climits>

#include "core/bind.h"
#include "gaussians2d/fit.h"
#include "gaussians2d/init.h"

namespace rk::gaussians2d {
namespace {

using namespace nb::literals;
using Planes = nb::ndarray<const float, nb::c_contig, nb::ndim<3>>;

// A Fitter, with the arrays that it points into.
class FusedFit {
 public:
  FusedFit(const Device& device, FloatInput target, OptionalInput weights, bool high_precision,
           const FitSettings& settings, int capacity)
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
               high_precision};
  }

  size_t workspace_bytes(const Device& device) const {
    Arena arena;
    make(device, arena);
    return arena.used();
  }

  void load(const Device& device, Workspace workspace, Array<float> gaussians, Array<float> moments,
            Array<int> size_classes, int step) {
    const size_t count = size_classes.size(), values = count * (kColor + target_.channels);
    if (count > size_t(capacity_)) throw std::invalid_argument("more Gaussians than the fit's capacity");
    Arena arena(checked_data(workspace, workspace_bytes(device), device, "workspace"));
    const FitState state = {checked_data(gaussians, values, device, "gaussians"),
                            checked_data(moments, 2 * values, device, "moments"),
                            checked_data(size_classes, count, device, "size_classes"), int(count), step};
    workspace_ = workspace, gaussians_ = gaussians, moments_ = moments, size_classes_ = size_classes;
    fitter_ = make(device, arena);
    const nb::gil_scoped_release unlocked;
    fitter_->load(device, state);
  }

  void run_steps(const Device& device, nb::ndarray<const float, nb::c_contig, nb::device::cpu> lr_scales) {
    loaded().run_steps(device, lr_scales.data(), int(lr_scales.size()));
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
    if (!fitter_) throw std::logic_error("call load() first");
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

void spawn(const Device& device, Array<const int> pixels, FloatInput sample_density, Planes values,
           Array<float> gaussians, float overlap, float min_sigma, float max_sigma, float color_gain) {
  const size_t count = pixels.size(), channels = values.shape(0);
  run_on<InitKernels>(device,
                      SpawnTask{checked_data(pixels, count, device, "pixels"),
                                checked_data(sample_density, count, device, "sample_density"),
                                checked_data(values, 1, device, "values"),
                                int(count),
                                int(channels),
                                int(values.shape(2)),
                                int(values.shape(1)),
                                {overlap, min_sigma, max_sigma, color_gain},
                                checked_data(gaussians, count * (kColor + channels), device, "gaussians")});
}

void pack(const Device& device, Array<float> means, Array<float> scales, Array<float> angles,
          Array<float> colors, FloatInput channel_scales, Array<float> gaussians, bool unpack) {
  const size_t count = angles.size(), channels = channel_scales.size();
  run_on<InitKernels>(device,
                      PackTask{unpack, int(count), int(channels),
                               checked_data(channel_scales, channels, device, "channel_scales"),
                               checked_data(means, 2 * count, device, "means"),
                               checked_data(scales, 2 * count, device, "scales"),
                               checked_data(angles, count, device, "angles"),
                               checked_data(colors, channels * count, device, "colors"),
                               checked_data(gaussians, (kColor + channels) * count, device, "gaussians")});
}

void storage_keys(const Device& device, FloatInput gaussians, float cutoff, Array<int> keys) {
  const size_t count = keys.size();
  run_on<InitKernels>(device, StorageKeys{checked_data(gaussians, count * kColor, device, "gaussians"),
                                          int(count), int(gaussians.size() / vmax(count, size_t(1))), cutoff,
                                          checked_data(keys, count, device, "keys")});
}

}  // namespace

void bind_fit(nb::module_ module) {
  module.attr("lr_scale_per_color") = kLrScalePerColor;
  module.def("spawn", &spawn, "device"_a, "pixels"_a, "sample_density"_a, "values"_a, "gaussians"_a,
             "overlap"_a, "min_sigma"_a, "max_sigma"_a, "color_gain"_a, ReleaseGil(),
             "Writes `gaussians` (count, 5 + channels), one on each of the flat indices `pixels`, coloured "
             "from `values` (channels, height, width).");
  module.def(
      "pack", &pack, "device"_a, "means"_a, "scales"_a, "angles"_a, "colors"_a, "channel_scales"_a,
      "gaussians"_a, "unpack"_a, ReleaseGil(),
      "Writes `gaussians` (count, 5 + channels) from a model's arrays, or with `unpack` those from it.");
  module.def("storage_keys", &storage_keys, "device"_a, "gaussians"_a, "cutoff"_a, "keys"_a, ReleaseGil(),
             "Writes an int32 sort key for each Gaussian, by its tile and then its height.");
  nb::class_<FitSettings>(module, "FitSettings", "The hyperparameters of the fused fit.")
      .def(nb::init<float, float, float, float, float, float, float, float, float, float, float>(),
           "position_lr"_a, "shape_lr"_a, "luma_lr"_a, "chroma_lr"_a, "full_lr_area"_a,
           "min_color_lr_scale"_a, "beta1"_a, "beta2"_a, "min_sigma"_a, "max_sigma"_a, "cutoff"_a,
           "`position_lr` and `cutoff` are in sigmas, the sigmas and the area in pixels, and the colours' "
           "learning rates in units of the target's peak.");
  nb::class_<FusedFit>(
      module, "FusedFit",
      "Fits 2D Gaussians to an image: render, squared error, gradient and Adam in native code.")
      .def(nb::init<const Device&, FloatInput, OptionalInput, bool, const FitSettings&, int>(), "device"_a,
           "target"_a, "weights"_a.none(), "high_precision"_a, "settings"_a, "capacity"_a,
           "`target` is (1 to 4 channels, height, width), within -1 to 1, and `weights` (height, width). "
           "`capacity` is the largest count of Gaussians.")
      .def("workspace_bytes", &FusedFit::workspace_bytes, "device"_a,
           "Returns the bytes of the workspace that `load` needs.")
      .def("load", &FusedFit::load, "device"_a, "workspace"_a, "gaussians"_a, "moments"_a, "size_classes"_a,
           "step"_a,
           "Adopts `gaussians` (count, 5 + channels), Adam's `moments` (2, count, 5 + channels) and "
           "`size_classes` (count,), and renders them.")
      .def("run_steps", &FusedFit::run_steps, "device"_a, "lr_scales"_a, ReleaseGil(),
           "Takes a step in place for each factor on the learning rates in `lr_scales`, a float32 CPU array.")
      .def("residual", &FusedFit::residual, "device"_a, "out"_a, ReleaseGil(),
           "Writes the render minus the target to `out` (channels, height, width).");
}

}  // namespace rk::gaussians2d

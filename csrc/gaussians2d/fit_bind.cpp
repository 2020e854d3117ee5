// Python bindings of the fused fit of 2D Gaussians, and of their initialisation.
#include <nanobind/stl/pair.h>

#include <climits>
#include <vector>

#include "core/bind.h"
#include "gaussians2d/fit.h"
#include "gaussians2d/init.h"
#include "gaussians2d/pursuit.h"

namespace rk::gaussians2d {
namespace {

using namespace nb::literals;
using Planes = nb::ndarray<const float, nb::c_contig, nb::ndim<3>>;

// A Fitter, with the arrays that it points into.
class FusedFit {
 public:
  FusedFit(const Device& device, FloatInput target, OptionalInput weights, bool high_precision,
           const FitSettings& settings, const std::optional<RateSettings>& rate, int capacity)
      : values_(target), weights_(weights), settings_(settings), rate_(rate), capacity_(capacity) {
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
            Array<int> size_classes, OptionalArray<int> frozen, int step) {
    const size_t count = size_classes.size(), values = count * (kColor + target_.channels);
    if (count > size_t(capacity_)) throw std::invalid_argument("more Gaussians than the fit's capacity");
    if (bool(rate_) != bool(frozen)) throw std::invalid_argument("frozen: goes with a rate, and only then");
    Arena arena(checked_data(workspace, workspace_bytes(device), device, "workspace"));
    const FitState state = {checked_data(gaussians, values, device, "gaussians"),
                            checked_data(moments, 2 * values, device, "moments"),
                            checked_data(size_classes, count, device, "size_classes"),
                            checked_data(frozen, count, device, "frozen"),
                            int(count),
                            step};
    workspace_ = workspace, gaussians_ = gaussians, moments_ = moments, size_classes_ = size_classes;
    frozen_ = frozen;
    fitter_ = make(device, arena);
    const nb::gil_scoped_release unlocked;
    fitter_->load(device, state);
  }

  void run_steps(const Device& device, nb::ndarray<const float, nb::shape<-1, 4>, nb::device::cpu> rows) {
    const auto side = [](float offset) { return (offset > 0.f) - (offset < 0.f); };
    std::vector<StepPlan> plans(rows.shape(0));
    for (size_t k = 0; k < plans.size(); ++k)
      plans[k] = {rows(k, 0), {side(rows(k, 1)), side(rows(k, 2))}, rows(k, 3)};
    loaded().run_steps(device, plans.data(), int(plans.size()));
  }

  void residual(const Device& device, Array<float> out) {
    loaded().residual(device, checked_data(out, values_.size(), device, "out"));
  }

 private:
  std::unique_ptr<Fitter> make(const Device& device, Arena& arena) const {
    return dispatch<FitKernels>(device, [&](auto backend) {
      return backend.make_fitter(arena, target_, settings_, rate_, capacity_);
    });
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
  OptionalArray<int> frozen_;
  FitTarget target_;
  FitSettings settings_;
  std::optional<RateSettings> rate_;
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

void subpixel_target(const Device& device, Planes image, OptionalInput mask, int dx, int dy,
                     const SubpixelSettings& settings, Array<float> values, Array<float> weights) {
  const size_t pixels = image.shape(1) * image.shape(2);
  if (image.shape(0) > kChannelGroup || pixels > INT_MAX) throw std::invalid_argument("image: too large");
  run_on<InitKernels>(device, SubpixelTarget{checked_data(image, 1, device, "image"),
                                             checked_data(mask, pixels, device, "mask"),
                                             int(image.shape(0)),
                                             int(image.shape(2)),
                                             int(image.shape(1)),
                                             {clamp(dx, -1, 1), clamp(dy, -1, 1)},
                                             settings,
                                             checked_data(values, image.size(), device, "values"),
                                             checked_data(weights, pixels, device, "weights")});
}

Pyramid checked_pyramid(const Device& device, const Planes& residual, int levels,
                        const Array<float>& scratch) {
  Pyramid pyramid = {checked_data(residual, 1, device, "residual"),
                     nullptr,
                     int(residual.shape(0)),
                     int(residual.shape(2)),
                     int(residual.shape(1)),
                     levels};
  if (pyramid.channels > kChannelGroup || levels < 1 || levels > Pyramid::kMaxLevels ||
      residual.size() > INT_MAX)
    throw std::invalid_argument("expected at most 4 channels, 16 levels and 2^31 values");
  pyramid.scratch = checked_data(scratch, pyramid.scratch_size(), device, "scratch");
  return pyramid;
}

void rank_atoms(const Device& device, Planes residual, int levels, Array<float> scratch, float level_gain,
                float temperature, uint32_t seed, Array<float> priorities) {
  const Pyramid pyramid = checked_pyramid(device, residual, levels, scratch);
  run_on<PursuitKernels>(device, RankAtoms{pyramid, level_gain, temperature, seed,
                                           checked_data(priorities, pyramid.atoms(), device, "priorities")});
}

void spawn_atoms(const Device& device, Planes residual, int levels, Array<float> scratch,
                 Array<const int64_t> atoms, float sigma, float color_gain, Array<float> gaussians) {
  const Pyramid pyramid = checked_pyramid(device, residual, levels, scratch);
  const size_t count = atoms.size();
  run_on<PursuitKernels>(
      device, SpawnAtoms{pyramid, checked_data(atoms, count, device, "atoms"), int(count), sigma, color_gain,
                         checked_data(gaussians, count * (kColor + pyramid.channels), device, "gaussians")});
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
  module.def(
      "pyramid_sizes",
      [](int channels, int width, int height, int levels) {
        const Pyramid pyramid = {nullptr, nullptr, channels, width, height, levels};
        return std::pair{pyramid.atoms(), pyramid.scratch_size()};
      },
      "channels"_a, "width"_a, "height"_a, "levels"_a,
      "Returns the number of atoms in a pyramid, and the floats of its scratch.");
  module.def("rank_atoms", &rank_atoms, "device"_a, "residual"_a, "levels"_a, "scratch"_a, "level_gain"_a,
             "temperature"_a, "seed"_a, "priorities"_a, ReleaseGil(),
             "Builds the pyramid of `residual` (channels, height, width) in `scratch`, and writes each "
             "atom's priority.");
  module.def(
      "spawn_atoms", &spawn_atoms, "device"_a, "residual"_a, "levels"_a, "scratch"_a, "atoms"_a, "sigma"_a,
      "color_gain"_a, "gaussians"_a, ReleaseGil(),
      "Writes `gaussians` (count, 5 + channels) for these atoms of the pyramid that `rank_atoms` built.");
  nb::class_<SubpixelSettings>(module, "SubpixelSettings", "The weights in the loss of a subpixel step.")
      .def(nb::init<float, float, float>(), "flat_weight"_a, "edge_weight"_a, "flat_contrast"_a,
           "The weight is midway between the two where the nearest pixels differ by `flat_contrast`.");
  module.def("subpixel_target", &subpixel_target, "device"_a, "image"_a, "mask"_a.none(), "dx"_a, "dy"_a,
             "settings"_a, "values"_a, "weights"_a, ReleaseGil(),
             "Writes `image` (channels, height, width) at an offset in half pixels, and the weights of those "
             "`values`.");
  nb::class_<RateSettings>(module, "RateSettings",
                           "The rate term of the fused fit, and the lattice it rounds to.")
      .def(nb::init<codec::Quantizer, float, float, float, float, float, float, float, float>(),
           "quantizer"_a, "amplitude_weight"_a, "amplitude_floor"_a, "chroma_weight"_a, "chroma_floor"_a,
           "area_weight"_a, "ratio_weight"_a, "lr_power"_a, "lr_amplitude"_a,
           "The weights are in squared quantisation steps, and the floors in steps.");
  nb::class_<FitSettings>(module, "FitSettings", "The hyperparameters of the fused fit.")
      .def(nb::init<float, float, float, float, float, float, float, float, float, float, float,
                    SubpixelSettings>(),
           "position_lr"_a, "shape_lr"_a, "luma_lr"_a, "chroma_lr"_a, "full_lr_area"_a,
           "min_color_lr_scale"_a, "beta1"_a, "beta2"_a, "min_sigma"_a, "max_sigma"_a, "cutoff"_a,
           "subpixel"_a,
           "`position_lr` and `cutoff` are in sigmas, the sigmas and the area in pixels, and the colours' "
           "learning rates in units of the target's peak.");
  nb::class_<FusedFit>(
      module, "FusedFit",
      "Fits 2D Gaussians to an image: render, squared error, gradient and Adam in native code.")
      .def(nb::init<const Device&, FloatInput, OptionalInput, bool, const FitSettings&,
                    const std::optional<RateSettings>&, int>(),
           "device"_a, "target"_a, "weights"_a.none(), "high_precision"_a, "settings"_a, "rate"_a.none(),
           "capacity"_a,
           "`target` is (1 to 4 channels, height, width), within -1 to 1, and `weights` (height, width). "
           "`capacity` is the largest count of Gaussians.")
      .def("workspace_bytes", &FusedFit::workspace_bytes, "device"_a,
           "Returns the bytes of the workspace that `load` needs.")
      .def("load", &FusedFit::load, "device"_a, "workspace"_a, "gaussians"_a, "moments"_a, "size_classes"_a,
           "frozen"_a.none(), "step"_a,
           "Adopts `gaussians` (count, 5 + channels), Adam's `moments` (2, count, 5 + channels) and "
           "`size_classes` (count,), and renders them. With a rate, `frozen` (count,) marks those that have "
           "been rounded.")
      .def("run_steps", &FusedFit::run_steps, "device"_a, "plans"_a, ReleaseGil(),
           "Takes a step in place for each row of `plans`, a float32 CPU array: the factor on the learning "
           "rates, the signs of x and y of any subpixel step that follows, and any tolerance for rounding.")
      .def("residual", &FusedFit::residual, "device"_a, "out"_a, ReleaseGil(),
           "Writes the render minus the target to `out` (channels, height, width).");
}

}  // namespace rk::gaussians2d

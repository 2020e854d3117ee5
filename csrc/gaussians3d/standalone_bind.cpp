// Python bindings of the SH and covariance ops.
#include <climits>

#include "core/half_bind.h"
#include "gaussians3d/standalone.h"

namespace rk::gaussians3d {
namespace {

// One call of the SH op. It keeps its arrays alive, so the pointers stay valid.
class ShBinding {
 public:
  ShBinding(const Device& device, FloatInput dirs, StoredInput coeffs, OptionalArray<const bool> masks,
            int scenes, int views, int count, int stored, int channels, int degree)
      : device_(device),
        dirs_(dirs),
        coeffs_(coeffs),
        masks_(masks),
        samples_(size_t(scenes) * views * count) {
    const int used = (degree + 1) * (degree + 1);
    if (degree < 0 || used > vmin(stored, kMaxShOpCoeffs))
      throw std::invalid_argument("coeffs: too few for the degree");
    const size_t rows = size_t(scenes) * count;
    if (vmax(samples_, rows) * vmax(channels, 1) > INT_MAX) throw std::invalid_argument("dirs: too many");
    in_ = {checked_data(dirs, 3 * samples_, device, "dirs"),
           checked_data(coeffs, rows * stored * channels, device, "coeffs"),
           checked_data(masks, samples_, device, "masks"),
           storage_type(coeffs, "coeffs"),
           scenes,
           views,
           count,
           stored,
           used,
           channels};
  }

  void forward(Array<float> values) const {
    run_on<StandaloneKernels>(
        device_, ShForward{in_, checked_data(values, samples_ * in_.channels, device_, "values")});
  }

  void backward(FloatInput grad_values, OptionalOutput grad_dirs, OptionalOutput grad_coeffs) const {
    const float* grad = checked_data(grad_values, samples_ * in_.channels, device_, "grad_values");
    if (grad_dirs) {
      float* to = checked_data(grad_dirs, 3 * samples_, device_, "grad_dirs");
      run_on<StandaloneKernels>(device_, ShDirsBackward{in_, grad, to});
    }
    if (grad_coeffs) {
      float* to = checked_data(grad_coeffs, coeffs_.size(), device_, "grad_coeffs");
      run_on<StandaloneKernels>(device_, ShCoeffsBackward{in_, grad, to});
    }
  }

 private:
  Device device_;
  FloatInput dirs_;
  StoredInput coeffs_;
  OptionalArray<const bool> masks_;
  size_t samples_;
  ShInputs in_;
};

CovarianceInputs covariance_inputs(const Device& device, const FloatInput& quats, const FloatInput& scales) {
  const size_t count = quats.size() / 4;
  if (count > INT_MAX) throw std::invalid_argument("quats: too many");
  return {checked_data(quats, 0, device, "quats"), checked_data(scales, 3 * count, device, "scales"),
          int(count)};
}

void covariances(const Device& device, FloatInput quats, FloatInput scales, Array<float> covars) {
  run_on<StandaloneKernels>(device,
                            CovarianceForward{covariance_inputs(device, quats, scales),
                                              checked_data(covars, 2 * scales.size(), device, "covars")});
}

void covariances_backward(const Device& device, FloatInput quats, FloatInput scales, FloatInput grad_covars,
                          Array<float> grad_quats, Array<float> grad_scales) {
  run_on<StandaloneKernels>(
      device, CovarianceBackward{covariance_inputs(device, quats, scales),
                                 checked_data(grad_covars, 2 * scales.size(), device, "grad_covars"),
                                 checked_data(grad_quats, quats.size(), device, "grad_quats"),
                                 checked_data(grad_scales, scales.size(), device, "grad_scales")});
}

}  // namespace

void bind_standalone(nb::module_ module) {
  using namespace nb::literals;
  nb::class_<ShBinding>(module, "SphericalHarmonics", "Evaluates SH of up to degree 4, of any channel count.")
      .def(
          nb::init<const Device&, FloatInput, StoredInput, OptionalArray<const bool>, int, int, int, int, int,
                   int>(),
          "device"_a, "dirs"_a, "coeffs"_a, "masks"_a.none(), "scenes"_a, "views"_a, "count"_a, "stored"_a,
          "channels"_a, "degree"_a,
          "`dirs` is (scenes, views, count, 3), and `coeffs` (scenes, count, stored, channels), which may be "
          "16-bit.")
      .def("forward", &ShBinding::forward, "values"_a, ReleaseGil(),
           "Writes `values` (scenes, views, count, channels), with zeros where `masks` is false.")
      .def("backward", &ShBinding::backward, "grad_values"_a, "grad_dirs"_a.none(), "grad_coeffs"_a.none(),
           ReleaseGil(), "Writes the gradients that are given, in float32.");
  module.def("covariances", &covariances, "device"_a, "quats"_a, "scales"_a, "covars"_a, ReleaseGil(),
             "Writes the covariances' upper triangles, (N, 6).");
  module.def("covariances_backward", &covariances_backward, "device"_a, "quats"_a, "scales"_a,
             "grad_covars"_a, "grad_quats"_a, "grad_scales"_a, ReleaseGil(),
             "Writes the gradients of `quats` and `scales`.");
}

}  // namespace rk::gaussians3d

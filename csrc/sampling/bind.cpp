// The Python bindings of pixel sampling.
#include "core/bind.h"

#include "sampling/sampling.h"

namespace rk::sampling {
namespace {

void error_density(const Device& device, FloatInput residual, FloatInput target, float highlight_level,
                   Array<float> density) {
  const size_t pixels = density.size(), values = residual.size();
  run_on<Kernels>(
      device, ErrorDensity{checked_data(residual, pixels, device, "residual"),
                           checked_data(target, values, device, "target"), int(values / pixels), int(pixels),
                           highlight_level, checked_data(density, pixels, device, "density")});
}

void build_pdf(const Device& device, FloatInput density, Array<const int> curve, int num_samples,
               Array<int64_t> pdf, Array<int64_t> totals) {
  const size_t pixels = curve.size();
  run_on<Kernels>(device, BuildPdf{checked_data(density, pixels, device, "density"),
                                   checked_data(curve, 1, device, "curve"), int(pixels), num_samples,
                                   checked_data(pdf, pixels, device, "pdf"),
                                   checked_data(totals, kNumTotals, device, "totals")});
}

void sample_inverse_cdf(const Device& device, Array<const int64_t> cdf, Array<const int> curve, double offset,
                        Array<int> samples, Array<float> sample_density) {
  const size_t pixels = curve.size(), num_samples = samples.size();
  run_on<Kernels>(
      device, InverseCdfSample{checked_data(cdf, pixels, device, "cdf"),
                               checked_data(curve, 1, device, "curve"), int(pixels), int(num_samples), offset,
                               checked_data(samples, num_samples, device, "samples"),
                               checked_data(sample_density, num_samples, device, "sample_density")});
}

}  // namespace

void bind(nb::module_ module) {
  using namespace nb::literals;
  module.attr("num_totals") = kNumTotals;
  module.def("error_density", error_density, "device"_a, "residual"_a, "target"_a, "highlight_level"_a,
             "density"_a, ReleaseGil(),
             "Writes a `density` (H, W) from 0 to 1, for a `residual` and a `target` of shape (C, H, W).");
  module.def("build_pdf", build_pdf, "device"_a, "density"_a, "curve"_a, "num_samples"_a, "pdf"_a, "totals"_a,
             ReleaseGil(),
             "Writes each pixel's int64 mass in the order of `curve`. `totals` is `num_totals` of scratch.");
  module.def("sample_inverse_cdf", sample_inverse_cdf, "device"_a, "cdf"_a, "curve"_a, "offset"_a,
             "samples"_a, "sample_density"_a, ReleaseGil(),
             "Writes stratified pixel indices, and the samples per pixel at each. `offset` is in [0, 1).");
}

}  // namespace rk::sampling

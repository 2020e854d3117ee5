#include "core/bind.h"

#include "sampling/sampling.h"

namespace rk::sampling {
namespace {

void error_map(const Device& device, FloatInput residual, FloatInput target, float level,
               Array<float> density) {
  const size_t pixels = density.size(), values = residual.size();
  run_on<Kernels>(device, ErrorMap{checked_data(residual, pixels, device, "residual"),
                                   checked_data(target, values, device, "target"), int(values / pixels),
                                   int(pixels), level, checked_data(density, pixels, device, "density")});
}

void weigh(const Device& device, FloatInput density, Array<const int> curve, int picks, Array<int64_t> masses,
           Array<int64_t> totals) {
  const size_t pixels = curve.size();
  run_on<Kernels>(device, Weighing{checked_data(density, pixels, device, "density"),
                                   checked_data(curve, 1, device, "curve"), int(pixels), picks,
                                   checked_data(masses, pixels, device, "masses"),
                                   checked_data(totals, kTotals, device, "totals")});
}

void pick(const Device& device, Array<const int64_t> running, Array<const int> curve, double phase,
          Array<int> picked, Array<float> crowding) {
  const size_t pixels = curve.size(), picks = picked.size();
  run_on<Kernels>(device, Picking{checked_data(running, pixels, device, "running"),
                                  checked_data(curve, 1, device, "curve"), int(pixels), int(picks), phase,
                                  checked_data(picked, picks, device, "picked"),
                                  checked_data(crowding, picks, device, "crowding")});
}

}  // namespace

void bind(nb::module_ module) {
  module.attr("totals") = kTotals;
  module.def("error_map", error_map, ReleaseGil());
  module.def("weigh", weigh, ReleaseGil());
  module.def("pick", pick, ReleaseGil());
}

}  // namespace rk::sampling

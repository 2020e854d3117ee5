#include "core/bind.h"

#include "sampling/sampling.h"

namespace rk::sampling {
namespace {

void error_map(const Device& device, Values residual, Values target, float level, Array<float> density) {
  const size_t pixels = density.size(), values = residual.size();
  run_on<Kernels>(device, ErrorMap{checked(residual, pixels, device, "residual"),
                                   checked(target, values, device, "target"), int(values / pixels),
                                   int(pixels), level, checked(density, pixels, device, "density")});
}

void weigh(const Device& device, Values density, Array<const int> curve, int picks, Array<int64_t> masses,
           Array<int64_t> totals) {
  const size_t pixels = curve.size();
  run_on<Kernels>(
      device,
      Weighing{checked(density, pixels, device, "density"), checked(curve, 1, device, "curve"), int(pixels),
               picks, checked(masses, pixels, device, "masses"), checked(totals, kTotals, device, "totals")});
}

void pick(const Device& device, Array<const int64_t> running, Array<const int> curve, double phase,
          Array<int> picked, Array<float> crowding) {
  const size_t pixels = curve.size(), picks = picked.size();
  run_on<Kernels>(device,
                  Picking{checked(running, pixels, device, "running"), checked(curve, 1, device, "curve"),
                          int(pixels), int(picks), phase, checked(picked, picks, device, "picked"),
                          checked(crowding, picks, device, "crowding")});
}

}  // namespace

void bind(nb::module_ module) {
  module.attr("totals") = kTotals;
  module.def("error_map", error_map, WithoutGil());
  module.def("weigh", weigh, WithoutGil());
  module.def("pick", pick, WithoutGil());
}

}  // namespace rk::sampling

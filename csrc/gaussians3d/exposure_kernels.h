// Defines the members of `ExposureKernels`, for a file that has included its backend's runner.
#pragma once

#include "gaussians3d/exposure.h"

namespace rk::gaussians3d {

template <class Backend>
void ExposureKernels<Backend>::forward(const ExposureTable& table, Exposure* exposure) const {
  RunnerFor<Backend>(device).for_each(kExposureSize, [=] RK_LAMBDA(int column) {
    float total = 0.f;
    RK_UNROLL
    for (int view = 0; view < table.views; ++view) total += table.rows[view * kExposureSize + column];
    const float value = table.rows[table.view * kExposureSize + column] - total / table.views;
    reinterpret_cast<float*>(exposure)[column] = column < 3 ? expf(value) : value;
  });
}

template <class Backend>
void ExposureKernels<Backend>::backward(const ExposureTable& table, const Exposure* exposure,
                                        const float* colors, const float* grad_colors, int count,
                                        float* partials) const {
  const RunnerFor<Backend> runner(device);
  const int num_partials =
      runner.template partial_sums<kExposureSize>(count, partials, [=] RK_LAMBDA(size_t splat, float* sums) {
        const Float3 grad = load3(grad_colors + 3 * splat);
        store3(sums, load3(sums) + grad * (load3(colors + 3 * splat) - exposure->offset));
        store3(sums + 3, load3(sums + 3) + grad);
      });
  runner.for_each(table.views * kExposureSize, [=] RK_LAMBDA(int at) {
    float total = 0.f;
    RK_UNROLL
    for (int k = 0; k < num_partials; ++k) total += partials[k * kExposureSize + at % kExposureSize];
    table.grad_rows[at] = total * (float(at / kExposureSize == table.view) - 1.f / table.views);
  });
}

}  // namespace rk::gaussians3d

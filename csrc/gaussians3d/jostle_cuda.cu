#include "core/runner_cuda.cuh"
#include "gaussians3d/jostle.h"

namespace rk::gaussians3d::cuda {

void run(const Device& device, const Jostle& jostle) { CudaRunner(device).each(jostle.count, jostle); }

}  // namespace rk::gaussians3d::cuda

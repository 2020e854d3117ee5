// The entry point of the interleaved splats' backward pass on the GPU.
#pragma once

#include "mvp/interleave_bwd.h"
#include "mvp/overloaded_packets.cuh"

namespace rk::mvp {

// Does what the CPU's driver in interleave_bwd.h does.
void splat_backward(const Device& device, const Inputs& in, OpMemory& memory, const SavedForBackward& saved,
                    const cuda::OverloadedPackets& overloaded, const GradSums& sums, const Gradients& grad);

}  // namespace rk::mvp

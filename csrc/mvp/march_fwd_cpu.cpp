// MVP's forward pass on the CPU: the BVH build, then ray marching with a task for every few patches.
#include "core/radix_sort_cpu.h"
#include "core/runner_cpu.h"
#include "mvp/bvh_build.h"
#include "mvp/march_cpu.h"
#include "mvp/march_fwd.h"

namespace rk::mvp {

using namespace cpu;

namespace {

constexpr int kPatchesPerTask = 4;

template <class Medium>
void march_fwd_patch(const Inputs& in, const Medium& medium, const SavedForBackward& saved, int patch,
                     const Outputs& out) {
  const RayPatches patches(in.ray_source.dims);
  const int scene = patches.scene(patch, in.primitives);
  Packet packet;
  RayIntegrator integrators[kRays];
  typename Medium::Foreground foregrounds[kRays];
  int indices[kRays];
  packet.fill(saved.bvh, scene, [&](int k) {
    const Ray ray = generate_ray(in.ray_source, indices[k] = patches.ray(patch, k));
    foregrounds[k] = {in, ray, indices[k]};
    return ray;
  });
  march(medium, saved.bvh, scene, packet, [&](int k, const Sample& sample, int primitive, int step) {
    const Float4 rgb_step = foregrounds[k].over(sample.rgb_step(step), step);
    return integrators[k].add_sample(rgb_step, sample.alpha, primitive, step, saved.terminations, indices[k]);
  });
  for (int k = 0; k < kRays; ++k) {
    if (indices[k] >= 0) integrators[k].write(packet.rays[k], out, saved, indices[k]);
  }
}

}  // namespace

template <>
void Kernels<Cpu>::forward(const Inputs& in, OpMemory& memory, const Outputs& out) const {
  const SavedForBackward saved(memory.saved, in);
  const int count = in.primitives.total();
  const HilbertKeys keys(memory.scratch, in.primitives);
  const CpuRadixSort sort(memory.scratch, count, 0, keys.bits(),
                          {memory.scratch.allocate<uint32_t>(count), saved.bvh.order});
  if (!memory.allocated) return;

  const CpuRunner runner(device);
  if (count) {
    keys.estimate_bounds(runner);
    runner.for_each(
        count, [keys, input = sort.input()](int primitive) { input.keys[primitive] = keys.key(primitive); });
    sort.run(device.threads, true);
  }
  build_bvh(runner, saved.bvh, in.primitives);
  with_medium(in, [&](const auto& medium) {
    parallel_ranges(device.threads, RayPatches(in.ray_source.dims).count(), kPatchesPerTask,
                    [&](int begin, int end) {
                      for (int patch = begin; patch < end; ++patch)
                        march_fwd_patch(in, medium, saved, patch, out);
                    });
  });
}

}  // namespace rk::mvp

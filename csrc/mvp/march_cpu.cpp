// MVP's forward pass on the CPU.
#include "mvp/march_cpu.h"
#include "core/radix_sort_cpu.h"
#include "core/runner_cpu.h"
#include "mvp/bvh_build.h"
#include "mvp/march.h"

namespace rk::mvp {

using namespace cpu;

namespace {

constexpr int kPatchesInTask = 4;

template <class Medium>
void draw_patch(const Inputs& in, const Medium& medium, const SavedForBackward& kept, int patch,
                const Outputs& out) {
  const Patches patches(in.sight.dims);
  const int scene = patches.scene(patch, in.boxes);
  Packet packet;
  Pixel pixels[kRays];
  typename Medium::Foreground foregrounds[kRays];
  int indices[kRays];
  packet.fill(kept.tree, scene, [&](int k) {
    const Ray ray = ray_of(in.sight, indices[k] = patches.ray(patch, k));
    foregrounds[k] = {in, ray, indices[k]};
    return ray;
  });
  march(medium, kept.tree, scene, packet, [&](int k, const Sample& sample, int box, int step) {
    const Float4 shade = foregrounds[k].over(sample.shade(step), step);
    return pixels[k].take(shade, sample.alpha, box, step, kept.endings, indices[k]);
  });
  for (int k = 0; k < kRays; ++k) {
    if (indices[k] >= 0) pixels[k].write(packet.rays[k], out, kept, indices[k]);
  }
}

}  // namespace

template <>
void Kernels<Cpu>::forward(const Inputs& in, OpMemory& memory, const Outputs& out) const {
  const SavedForBackward kept(memory.saved, in);
  const int boxes = in.boxes.total();
  const Keys keys(memory.scratch, in.boxes);
  const CpuRadixSort sort(memory.scratch, boxes, 0, keys.bits(),
                          {memory.scratch.allocate<uint32_t>(boxes), kept.tree.order});
  if (!memory.allocated) return;

  const CpuRunner runner(device);
  if (boxes) {
    keys.survey(runner);
    runner.for_each(boxes, [keys, input = sort.input()](int box) { input.keys[box] = keys.of(box); });
    sort.run(device.threads, true);
  }
  bound_levels(runner, kept.tree, in.boxes);
  with_medium(in, [&](const auto& medium) {
    parallel_ranges(device.threads, Patches(in.sight.dims).count(), kPatchesInTask, [&](int begin, int end) {
      for (int patch = begin; patch < end; ++patch) draw_patch(in, medium, kept, patch, out);
    });
  });
}

}  // namespace rk::mvp

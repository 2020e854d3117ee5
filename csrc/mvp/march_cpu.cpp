// MVP's forward pass on the CPU. A thread takes a patch through each window step by step, and through the
// boxes that may cover a step by their index. So every ray gets its samples in their exact order.
#include "core/radix_sort_cpu.h"
#include "core/runner_cpu.h"
#include "mvp/march.h"
#include "mvp/packet_cpu.h"
#include "mvp/planting.h"

namespace rk::mvp {

using namespace cpu;

namespace {

constexpr int kPatchesInTask = 4;

template <class Medium>
class Patch {
 public:
  Patch(const Inputs& in, const Medium& medium, const Kept& kept, int patch) : medium_(medium), kept_(kept) {
    const Patches patches(in.sight.canvas);
    scene_ = patches.scene(patch, in.boxes);
    packet_.fill(kept.tree, scene_,
                 [&](int k) { return ray_of(in.sight, indices_[k] = patches.ray(patch, k)); });
  }

  void draw(const Outputs& out) {
    Sweep sweep(kept_.tree, scene_);
    List list;
    Window window;
    while (const int size = sweep.next(packet_, list, window)) {
      for (int k = 0; k < size; ++k) packet_.tighten(list.items[k], window.rays);
      std::sort(list.items, list.items + size,
                [](const Candidate& a, const Candidate& b) { return a.box < b.box; });
      march(window, list, size);
    }
    for (int k = 0; k < kRays; ++k) {
      if (indices_[k] >= 0) pixels_[k].write(packet_.rays[k], out, kept_.endings, indices_[k]);
    }
  }

 private:
  void march(const Window& window, const List& list, int size) {
    int boxes[List::kRoom], count = 0;
    for (int step = window.begin, until = step; step < window.end && packet_.alive(step) & window.rays;) {
      if (step == until) {
        count = 0, until = window.end;
        for (int k = 0; k < size; ++k)
          boxes[count] = list.items[k].box, count += list.items[k].covers(step, until);
      }
      unsigned open = packet_.open_at(step) & window.rays;
      for (int k = 0; k < count; ++k) sample(step, boxes[k], open);
      step = count ? step + 1 : until;
    }
  }

  void sample(int step, int box, unsigned& open) {
    Places local;
    for_each_bit(packet_.inside(open, step, kept_.tree.poses[box], local), [&](int k) {
      const Sample sample = medium_.at(box, quad(local.get(k)));
      if (sample.usable() &&
          pixels_[k].take(sample.shade(step), sample.alpha, box, step, kept_.endings, indices_[k])) {
        packet_.end(k), open &= ~(1u << k);
      }
    });
  }

  const Medium medium_;  // a copy, so that the compiler sees that no store changes it
  const Kept& kept_;
  Packet packet_;
  Pixel pixels_[kRays];
  int scene_, indices_[kRays];
};

}  // namespace

template <>
void Kernels<Cpu>::forward(const Inputs& in, Memory& memory, const Outputs& out) const {
  const Kept kept(memory.kept, in);
  const int boxes = in.boxes.total();
  const Keys keys(memory.scratch, in.boxes);
  const CpuSort sort(memory.scratch, boxes, 0, keys.bits(),
                     {memory.scratch.take<uint32_t>(boxes), kept.tree.order});
  if (!memory.present) return;

  const CpuRunner runner(device);
  if (boxes) {
    keys.survey(runner);
    runner.each(boxes, [keys, input = sort.input()](int box) { input.keys[box] = keys.of(box); });
    sort.run(device.threads, true);
  }
  bound_levels(runner, kept.tree, in.boxes);
  with_medium(in, [&](const auto& medium) {
    parallel_ranges(device.threads, Patches(in.sight.canvas).count(), kPatchesInTask,
                    [&](int begin, int end) {
                      for (int patch = begin; patch < end; ++patch) Patch(in, medium, kept, patch).draw(out);
                    });
  });
}

}  // namespace rk::mvp

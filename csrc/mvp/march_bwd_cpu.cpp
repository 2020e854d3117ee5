// MVP's backward pass on the CPU, in bands of patches.
//
// First the threads share out the patches, and list a window of each. Then they share out the boxes, and each
// goes through its own in the order of the lists. So there are no atomics, and no sum depends on the thread
// count. The rays' gradients, if they are wanted, are summed by patch, which takes the samples once more.
#include "core/runner_cpu.h"
#include "mvp/interleave_bwd.h"
#include "mvp/packet_cpu.h"

namespace rk::mvp {

using namespace cpu;

namespace {

constexpr int kPatchesInBand = 128, kOwnersPerThread = 4;

template <int Channels>
void add_to(float* values, Float4 addend) {
  if constexpr (Channels == 4) {
    addend += load_float4(values);
    std::memcpy(values, &addend, sizeof addend);
  } else {
    store3(values, load3(values) + xyz(addend));
  }
}

template <int Channels>
void spread(const Lattice<Channels>& lattice, const Deposit& deposit, float* grad) {
  const Padded w(deposit.cell.offset);
  const Float4 rows = Float4{w.of_low[1], w.of_high[1], w.of_low[1], w.of_high[1]} *
                      Float4{w.of_low[2], w.of_low[2], w.of_high[2], w.of_high[2]};
  const Float4 ends[2] = {deposit.value * w.of_low[0], deposit.value * w.of_high[0]};
#pragma GCC unroll 8
  for (int k = 0; k < kCorners; ++k) {
    add_to<Channels>(grad + size_t(deposit.cell.voxel + lattice.corner(k)) * Channels,
                     ends[k % 2] * rows[k / 2]);
  }
}

// A patch, and its present window.
class Patch {
 public:
  void open(const Inputs& in, const SavedForBackward& kept, const Gradients& grad, int patch) {
    in_ = &in;
    const Patches patches(in.sight.dims);
    const int scene = patches.scene(patch, in.boxes);
    packet_.fill(kept.tree, scene, [&](int k) {
      Ray ray = ray_of(in.sight, indices_[k] = patches.ray(patch, k));
      trails_[k] = Trail(ray, kept, grad, indices_[k]);
      return ray;
    });
    sweep_ = Sweep(kept.tree, scene);
  }

  void next_window() {
    size_ = sweep_.next(packet_, list_, window_);
    for (int k = 0; k < size_; ++k) packet_.tighten(list_.items[k], window_.rays);
  }

  bool is_done() const { return size_ == 0; }

  // For the boxes that this one of the owners has.
  template <class Medium>
  void add_to_boxes(const Medium& medium, const Tree& tree, const Gradients& grad, Pose* sums, int owner,
                    int owners) const {
    for (const Candidate& candidate : std::span(list_.items, size_)) {
      if (int(golden_ratio_sample(candidate.box, owners)) != owner) continue;
      undo(medium, tree, candidate, grad.templates, grad.warps, [&](int, const Passage& passage) {
        if (!sums) return;
        Float4 rows[3];
        passage.pose_gradient(rows);
        for (int k = 0; k < 3; ++k) add_to<4>(sums[candidate.box].rows[k], rows[k]);
      });
    }
  }

  template <class Medium>
  void add_to_rays(const Medium& medium, const Tree& tree, RayGradient* sums) const {
    for (const Candidate& candidate : std::span(list_.items, size_)) {
      undo(medium, tree, candidate, nullptr, nullptr, [&](int ray, const Passage& passage) {
        const RayGradient part = passage.ray_gradient();
        sums[ray].origin += part.origin, sums[ray].stride += part.stride;
      });
    }
  }

 private:
  // Calls finish(ray, passage) for each ray that has samples in the box.
  template <class Medium, class Finish>
  void undo(const Medium& medium, const Tree& tree, const Candidate& candidate, float* grad_templates,
            float* grad_warps, Finish finish) const {
    const Pose& pose = tree.poses[candidate.box];
    const auto& material = medium.of(candidate.box);
    const int stride = medium.stride(candidate.box);
    Passage passages[kRays];
    typename Medium::Foreground foregrounds[kRays];
    unsigned met = 0;
    for (int step = align_step(candidate.first, stride); step <= candidate.last; step += stride) {
      Places local;
      const unsigned inside = packet_.inside(packet_.open_at(step) & window_.rays, step, pose, local);
      for_each_bit(inside & ~met, [&](int k) {
        passages[k] = Passage(packet_.rays[k], pose, candidate.box, step);
        foregrounds[k] = {*in_, packet_.rays[k], indices_[k]};
      });
      met |= inside;
      for_each_bit(inside, [&](int k) {
        Deposit to_template, to_warp;
        if (!passages[k].undo(material, foregrounds[k], trails_[k], step, to_float4(local.get(k)),
                              to_template, to_warp))
          return;
        if (grad_templates) spread(material.templates, to_template, grad_templates);
        if (material.warped && grad_warps) spread(material.warps, to_warp, grad_warps);
      });
    }
    for_each_bit(met, [&](int k) { finish(indices_[k], passages[k]); });
  }

  const Inputs* in_;
  Packet packet_;
  Trail trails_[kRays];
  int indices_[kRays], size_;
  Sweep sweep_;
  Window window_;
  List list_;
};

template <class Medium>
void undo_band(int threads, const Medium& medium, const Tree& tree, const Gradients& grad, const Sums& sums,
               std::span<Patch> band) {
  const int owners = threads > 1 ? threads * kOwnersPerThread : 1;
  while (true) {
    parallel_for(threads, int(band.size()), [&](int k) {
      band[k].next_window();
      if (sums.rays) band[k].add_to_rays(medium, tree, sums.rays);
    });
    if (std::ranges::all_of(band, &Patch::is_done)) return;
    if (!(grad.templates || grad.warps || sums.poses)) continue;
    parallel_for(threads, owners, [&](int owner) {
      const Medium local = medium;  // so that the compiler sees that no store changes it
      for (const Patch& patch : band) patch.add_to_boxes(local, tree, grad, sums.poses, owner, owners);
    });
  }
}

}  // namespace

template <>
void Kernels<Cpu>::backward(const Inputs& in, OpMemory& memory, const Gradients& grad) const {
  const SavedForBackward kept(memory.saved, in);
  const Sums sums(memory.scratch, in, grad);
  const int patches = Patches(in.sight.dims).count();
  Patch* room = memory.scratch.allocate<Patch>(vmin(patches, kPatchesInBand));
  splat_backward<Cpu>(device, in, memory, kept, sums, grad);
  if (!memory.allocated) return;

  if (sums.poses) std::fill_n(sums.poses, in.boxes.total(), Pose{});
  if (sums.rays) std::fill_n(sums.rays, in.sight.rays(), RayGradient{});
  const bool to_boxes = grad.templates || grad.warps || sums.poses;
  for (int first = 0; (to_boxes || sums.rays) && first < patches; first += kPatchesInBand) {
    const std::span band(room, vmin(patches - first, kPatchesInBand));
    parallel_for(device.threads, int(band.size()), [&](int k) { band[k].open(in, kept, grad, first + k); });
    with_medium(in,
                [&](const auto& medium) { undo_band(device.threads, medium, kept.tree, grad, sums, band); });
  }
  finish(CpuRunner(device), in, kept, sums, grad);
}

}  // namespace rk::mvp

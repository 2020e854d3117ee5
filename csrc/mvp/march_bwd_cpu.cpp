// MVP's backward pass on the CPU, in bands of patches.
//
// First the threads divide the patches, and list the candidates of one window of each. Then they divide the
// primitives, and each goes through its own in the order of the lists. So there are no atomics, and no sum
// depends on the thread count. The rays' gradients, if requested, are summed by patch, which evaluates the
// samples once more.
#include "core/runner_cpu.h"
#include "mvp/interleave_bwd.h"
#include "mvp/packet_cpu.h"

namespace rk::mvp {

using namespace cpu;

namespace {

constexpr int kPatchesPerBand = 128, kOwnersPerThread = 4;

template <int Channels>
void add_to(float* values, Float4 addend) {
  if constexpr (Channels == 4) {
    addend += load_float4(values);
    std::memcpy(values, &addend, sizeof addend);
  } else {
    store3(values, load3(values) + xyz(addend));
  }
}

// Adds a sample's gradient to the eight voxels of its cell.
template <int Channels>
void scatter_voxel_grad(const GridSampler<Channels>& sampler, const VoxelGrad& voxel_grad, float* grad) {
  const ZeroPaddedWeights w(voxel_grad.cell.offset);
  const Float4 rows = Float4{w.low_weight[1], w.high_weight[1], w.low_weight[1], w.high_weight[1]} *
                      Float4{w.low_weight[2], w.low_weight[2], w.high_weight[2], w.high_weight[2]};
  const Float4 ends[2] = {voxel_grad.value * w.low_weight[0], voxel_grad.value * w.high_weight[0]};
#pragma GCC unroll 8
  for (int k = 0; k < kCorners; ++k) {
    add_to<Channels>(grad + size_t(voxel_grad.cell.voxel + sampler.corner(k)) * Channels,
                     ends[k % 2] * rows[k / 2]);
  }
}

// One patch's backward pass, with its current window.
class PatchBackward {
 public:
  void init(const Inputs& in, const SavedForBackward& saved, const Gradients& grad, int patch) {
    in_ = &in;
    const RayPatches patches(in.ray_source.dims);
    const int scene = patches.scene(patch, in.primitives);
    packet_.fill(saved.bvh, scene, [&](int k) {
      Ray ray = generate_ray(in.ray_source, indices_[k] = patches.ray(patch, k));
      output_grads_[k] = RayOutputGrad(ray, saved, grad, indices_[k]);
      return ray;
    });
    traversal_ = Traversal(saved.bvh, scene);
  }

  void next_window() {
    size_ = traversal_.next(packet_, list_, window_);
    for (int k = 0; k < size_; ++k) packet_.tighten(list_.entries[k], window_.rays);
  }

  bool is_done() const { return size_ == 0; }

  // Adds the gradients of the primitives that hash to `owner`.
  template <class Medium>
  void add_primitive_grads(const Medium& medium, const Bvh& bvh, const Gradients& grad, Pose* sums, int owner,
                           int owners) const {
    for (const Candidate& candidate : std::span(list_.entries, size_)) {
      if (int(golden_ratio_sample(candidate.primitive, owners)) != owner) continue;
      backward_candidate(medium, bvh, candidate, grad.templates, grad.warps,
                         [&](int, const RayPrimitiveGrad& pair) {
                           if (!sums) return;
                           Float4 rows[3];
                           pair.pose_gradient(rows);
                           for (int k = 0; k < 3; ++k) add_to<4>(sums[candidate.primitive].rows[k], rows[k]);
                         });
    }
  }

  template <class Medium>
  void add_ray_grads(const Medium& medium, const Bvh& bvh, RayGradient* sums) const {
    for (const Candidate& candidate : std::span(list_.entries, size_)) {
      backward_candidate(medium, bvh, candidate, nullptr, nullptr,
                         [&](int ray, const RayPrimitiveGrad& pair) {
                           const RayGradient term = pair.ray_gradient();
                           sums[ray].origin += term.origin, sums[ray].delta += term.delta;
                         });
    }
  }

 private:
  // Calls finish(ray, pair) for each ray that has samples in the candidate's primitive.
  template <class Medium, class Finish>
  void backward_candidate(const Medium& medium, const Bvh& bvh, const Candidate& candidate,
                          float* grad_templates, float* grad_warps, Finish finish) const {
    const Pose& pose = bvh.poses[candidate.primitive];
    const auto& payload = medium.payload(candidate.primitive);
    const int stride = medium.stride(candidate.primitive);
    RayPrimitiveGrad pairs[kRays];
    typename Medium::Foreground foregrounds[kRays];
    unsigned entered = 0;
    for (int step = align_step(candidate.first, stride); step <= candidate.last; step += stride) {
      PacketPoints local;
      const unsigned inside = packet_.inside(packet_.sampling_at(step) & window_.rays, step, pose, local);
      for_each_bit(inside & ~entered, [&](int k) {
        pairs[k] = RayPrimitiveGrad(packet_.rays[k], pose, candidate.primitive, step);
        foregrounds[k] = {*in_, packet_.rays[k], indices_[k]};
      });
      entered |= inside;
      for_each_bit(inside, [&](int k) {
        VoxelGrad grad_template, grad_warp;
        if (!pairs[k].backward_sample(payload, foregrounds[k], output_grads_[k], step,
                                      to_float4(local.get(k)), grad_template, grad_warp))
          return;
        if (grad_templates) scatter_voxel_grad(payload.templates, grad_template, grad_templates);
        if (payload.warped && grad_warps) scatter_voxel_grad(payload.warps, grad_warp, grad_warps);
      });
    }
    for_each_bit(entered, [&](int k) { finish(indices_[k], pairs[k]); });
  }

  const Inputs* in_;
  Packet packet_;
  RayOutputGrad output_grads_[kRays];
  int indices_[kRays], size_;
  Traversal traversal_;
  Window window_;
  CandidateList list_;
};

template <class Medium>
void backward_band(int threads, const Medium& medium, const Bvh& bvh, const Gradients& grad,
                   const GradSums& sums, std::span<PatchBackward> band) {
  const int owners = threads > 1 ? threads * kOwnersPerThread : 1;
  while (true) {
    parallel_for(threads, int(band.size()), [&](int k) {
      band[k].next_window();
      if (sums.rays) band[k].add_ray_grads(medium, bvh, sums.rays);
    });
    if (std::ranges::all_of(band, &PatchBackward::is_done)) return;
    if (!(grad.templates || grad.warps || sums.poses)) continue;
    parallel_for(threads, owners, [&](int owner) {
      const Medium local = medium;  // so that the compiler sees that no store changes it
      for (const PatchBackward& patch : band)
        patch.add_primitive_grads(local, bvh, grad, sums.poses, owner, owners);
    });
  }
}

}  // namespace

template <>
void Kernels<Cpu>::backward(const Inputs& in, OpMemory& memory, const Gradients& grad) const {
  const SavedForBackward saved(memory.saved, in);
  const GradSums sums(memory.scratch, in, grad);
  const int patches = RayPatches(in.ray_source.dims).count();
  PatchBackward* band_storage = memory.scratch.allocate<PatchBackward>(vmin(patches, kPatchesPerBand));
  splat_backward(device, in, memory, saved, sums, grad);
  if (!memory.allocated) return;

  if (sums.poses) std::fill_n(sums.poses, in.primitives.total(), Pose{});
  if (sums.rays) std::fill_n(sums.rays, in.ray_source.num_rays(), RayGradient{});
  const bool needs_primitive_grads = grad.templates || grad.warps || sums.poses;
  for (int first = 0; (needs_primitive_grads || sums.rays) && first < patches; first += kPatchesPerBand) {
    const std::span band(band_storage, vmin(patches - first, kPatchesPerBand));
    parallel_for(device.threads, int(band.size()), [&](int k) { band[k].init(in, saved, grad, first + k); });
    with_medium(
        in, [&](const auto& medium) { backward_band(device.threads, medium, saved.bvh, grad, sums, band); });
  }
  write_input_grads(CpuRunner(device), in, saved, sums, grad);
}

}  // namespace rk::mvp

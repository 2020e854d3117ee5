// The fused fit of 2D Gaussians on the CPU, in two passes a step: each Gaussian gathers its gradient from the
// residual and takes an Adam step; then each tile of the residual is rendered again. Neither result depends
// on the number of threads.
#include "core/counting_sort_cpu.h"
#include "core/threads.h"
#include "gaussians2d/fit.h"
#include "gaussians2d/traversal.h"

namespace rk::gaussians2d {

using namespace cpu;

namespace {

constexpr int kMaxBatch = 128, kMinBatches = 128;

template <int C>
class CpuFitter final : public Fitter {
 public:
  CpuFitter(Arena& arena, const FitTarget& target, const FitSettings& settings, int capacity)
      : target_(target),
        settings_(settings),
        grid_(target.width, target.height, 1, kCellShift),
        counting_sort_(arena, grid_.keys()),
        keys_(arena.allocate<int>(capacity)),
        order_(arena.allocate<int>(capacity)),
        boxes_(arena.allocate<PixelBox>(capacity)),
        grad_image_{arena.allocate<float>(grad_image_size()), Planes<C>::stride_for(target.width)} {}

  void load(const Device& device, const FitState& state) override {
    state_ = state;
    std::fill_n(grad_image_.data, grad_image_size(), 0.f);  // for the padding
    for_each_batch(device, [&](int begin, int end) {
      for (int i = begin; i < end; ++i) bin(i);
    });
    update_residual(device);
  }

  void run_steps(const Device& device, const float* lr_scales, int steps) override {
    for (int k = 0; k < steps; ++k, ++state_.step) {
      const float lr_scale = lr_scales[k] * adam_bias_correction(settings_, state_.step);
      for_each_batch(device, [&](int begin, int end) { update(begin, end, lr_scale); });
      update_residual(device);
    }
  }

  void residual(const Device& device, float* out) override {
    const auto row_at = [&](int y, int channel) { return out + plane_offset(y, channel); };
    if (target_.weights) return render_residual(device, nullptr, row_at);
    parallel_for(device.threads, C, [&](int channel) {
      for (int y = 0; y < target_.height; ++y) {
        std::copy_n(grad_image_.at(0, y, channel), target_.width, row_at(y, channel));
      }
    });
  }

 private:
  static constexpr int P = kParameters<C>;

  size_t grad_image_size() const { return size_t(target_.height) * C * Planes<C>::stride_for(target_.width); }
  int64_t plane_offset(int y, int channel) const {
    return channel * target_.pixels() + int64_t(y) * target_.width;
  }
  Gaussian<C>& gaussian(int i) const { return reinterpret_cast<Gaussian<C>*>(state_.gaussians)[i]; }

  template <class Body>
  void for_each_batch(const Device& device, const Body& body) {
    parallel_ranges(device.threads, state_.count, clamp(state_.count / kMinBatches, 1, kMaxBatch), body);
  }

  void bin(int i) {
    boxes_[i] =
        bounds(gaussian(i).ellipse, settings_.cutoff, PixelBox::from_size(target_.width, target_.height));
    keys_[i] = grid_.key(0, boxes_[i]);
  }

  // Steps a batch of Gaussians, in several loops rather than one: Adam's vectorises, and the others' long
  // chains of divisions overlap.
  void update(int begin, int end, float lr_scale) {
    const FitSettings s = settings_;
    float directions[kMaxBatch * P];
    for (int i = begin; i < end; ++i) {
      const Gaussian<C> g = gaussian(i);
      float sums[kSums<C>] = {};
      if (!boxes_[i].empty()) gather<C, false>(g.ellipse, g.color, s.cutoff, boxes_[i], grad_image_, sums);
      std::copy_n(sums, P, directions + (i - begin) * P);
    }
    for (int k = 0; k < end - begin; ++k) to_luma_chroma<C>(directions + k * P);
    float* exp_avg = state_.moments + int64_t(begin) * P;
    float* exp_avg_sq = exp_avg + int64_t(state_.count) * P;
#pragma omp simd
    for (int k = 0; k < (end - begin) * P; ++k) {
      directions[k] = adam(directions[k], exp_avg[k], exp_avg_sq[k], s.beta1, s.beta2);
    }
    for (int i = begin; i < end; ++i)
      apply_step(gaussian(i), directions + (i - begin) * P, lr_scale, state_.count, s);
    for (int i = begin; i < end; ++i) bin(i);
  }

  void update_residual(const Device& device) {
    counting_sort_.sort(keys_, state_.count, order_);
    render_residual(device, target_.weights,
                    [&](int y, int channel) { return grad_image_.at(0, y, channel); });
  }

  // Writes weights · (render - target) to the rows that row_at(y, channel) returns.
  template <class RowOf>
  void render_residual(const Device& device, const float* weights, const RowOf& row_at) {
    const Tiling tiles = {target_.width, target_.height, kTileWidth, kTileHeight};
    parallel_for(device.threads, tiles.count(), [&](int task) {
      const PixelBox tile = tiles.tile(task);
      TileBuffer<C> buffer;
      const Planes<C> planes = buffer.planes().from(-tile.left, -tile.top);
      for_each_near(grid_, counting_sort_.starts, 0, tile, [&](int k) {
        const int i = order_[k], ahead = order_[vmin(k + kPrefetch, state_.count - 1)];
        __builtin_prefetch(boxes_ + ahead), __builtin_prefetch(&gaussian(ahead));
        const PixelBox clipped = boxes_[i].clipped_to(tile);
        if (!clipped.empty())
          splat<C>(gaussian(i).ellipse, gaussian(i).color, settings_.cutoff, clipped, planes);
      });
      for (int y = tile.top; y <= tile.bottom; ++y) {
        for (int channel = 0; channel < C; ++channel) {
          const float *rendered = planes.at(0, y, channel),
                      *expected = target_.values + plane_offset(y, channel);
          float* out = row_at(y, channel);
          for (int x = tile.left; x <= tile.right; ++x) {
            out[x] = (rendered[x] - expected[x]) * (weights ? weights[plane_offset(y, 0) + x] : 1.f);
          }
        }
      }
    });
  }

  FitTarget target_;
  FitSettings settings_;
  FitState state_ = {};
  LooseGrid grid_;
  CpuCountingSort counting_sort_;
  int *keys_, *order_;
  PixelBox* boxes_;
  Planes<C> grad_image_;  // of the loss, by pixel
};

}  // namespace

template <>
std::unique_ptr<Fitter> FitKernels<Cpu>::make_fitter(Arena& arena, const FitTarget& target,
                                                     const FitSettings& settings, int capacity) const {
  return with_constant<1, kChannelGroup>(target.channels, [&](auto channels) -> std::unique_ptr<Fitter> {
    return std::make_unique<CpuFitter<channels.value>>(arena, target, settings, capacity);
  });
}

}  // namespace rk::gaussians2d

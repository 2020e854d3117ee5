// The fused fit on the CPU, in two passes a step: each Gaussian gathers its gradient from the residual and
// moves; then each tile of the residual is drawn again. Neither depends on the number of threads.
#include "core/counting_sort_cpu.h"
#include "core/threads.h"
#include "gaussians2d/fit.h"
#include "gaussians2d/traversal.h"

namespace rk::gaussians2d {

using namespace cpu;

namespace {

constexpr int kLargestBatch = 128, kMinBatches = 128;

template <int C>
class CpuFitter final : public Fitter {
 public:
  CpuFitter(Arena& arena, const FitTarget& target, const FitSettings& settings, int capacity)
      : target_(target),
        settings_(settings),
        grid_(target.width, target.height, 1, kCellShift),
        buckets_(arena, grid_.keys()),
        keys_(arena.allocate<int>(capacity)),
        order_(arena.allocate<int>(capacity)),
        boxes_(arena.allocate<PixelBox>(capacity)),
        gradient_{arena.allocate<float>(gradient_size()), Planes<C>::stride_for(target.width)} {}

  void load(const Device& device, const FitState& state) override {
    state_ = state;
    std::fill_n(gradient_.data, gradient_size(), 0.f);  // for the padding
    for_each_batch(device, [&](int begin, int end) {
      for (int i = begin; i < end; ++i) file(i);
    });
    redraw(device);
  }

  void advance(const Device& device, const float* gains, int steps) override {
    for (int k = 0; k < steps; ++k, ++state_.step) {
      const float gain = gains[k] * adam_bias_correction(settings_, state_.step);
      for_each_batch(device, [&](int begin, int end) { update(begin, end, gain); });
      redraw(device);
    }
  }

  void residual(const Device& device, float* out) override {
    const auto row_of = [&](int y, int channel) { return out + plane_offset(y, channel); };
    if (target_.weights) return draw(device, nullptr, row_of);
    parallel_for(device.threads, C, [&](int channel) {
      for (int y = 0; y < target_.height; ++y) {
        std::copy_n(gradient_.at(0, y, channel), target_.width, row_of(y, channel));
      }
    });
  }

 private:
  static constexpr int P = kParameters<C>;

  size_t gradient_size() const { return size_t(target_.height) * C * Planes<C>::stride_for(target_.width); }
  int64_t plane_offset(int y, int channel) const {
    return channel * target_.pixels() + int64_t(y) * target_.width;
  }
  Gaussian<C>& gaussian(int i) const { return reinterpret_cast<Gaussian<C>*>(state_.gaussians)[i]; }

  template <class Body>
  void for_each_batch(const Device& device, const Body& body) {
    parallel_ranges(device.threads, state_.count, clamp(state_.count / kMinBatches, 1, kLargestBatch), body);
  }

  void file(int i) {
    boxes_[i] =
        bounds(gaussian(i).ellipse, settings_.cutoff, PixelBox::from_size(target_.width, target_.height));
    keys_[i] = grid_.key(0, boxes_[i]);
  }

  // Several loops rather than one: Adam's vectorises, and the others' long chains of divisions overlap.
  void update(int begin, int end, float gain) {
    const FitSettings s = settings_;
    float directions[kLargestBatch * P];
    for (int i = begin; i < end; ++i) {
      const Gaussian<C> g = gaussian(i);
      float sums[kSums<C>] = {};
      if (!boxes_[i].empty()) gather<C, false>(g.ellipse, g.color, s.cutoff, boxes_[i], gradient_, sums);
      std::copy_n(sums, P, directions + (i - begin) * P);
    }
    for (int k = 0; k < end - begin; ++k) to_luma_chroma<C>(directions + k * P);
    float* means = state_.moments + int64_t(begin) * P;
    float* squares = means + int64_t(state_.count) * P;
#pragma omp simd
    for (int k = 0; k < (end - begin) * P; ++k) {
      directions[k] = adam(directions[k], means[k], squares[k], s.beta1, s.beta2);
    }
    for (int i = begin; i < end; ++i)
      apply_step(gaussian(i), directions + (i - begin) * P, gain, state_.count, s);
    for (int i = begin; i < end; ++i) file(i);
  }

  void redraw(const Device& device) {
    buckets_.sort(keys_, state_.count, order_);
    draw(device, target_.weights, [&](int y, int channel) { return gradient_.at(0, y, channel); });
  }

  // Writes weights · (render - target) to the rows that row_of(y, channel) names.
  template <class RowOf>
  void draw(const Device& device, const float* weights, const RowOf& row_of) {
    const Tiling tiles = {target_.width, target_.height, kTileWidth, kTileHeight};
    parallel_for(device.threads, tiles.count(), [&](int task) {
      const PixelBox tile = tiles.tile(task);
      TileBuffer<C> buffer;
      const Planes<C> planes = buffer.planes().from(-tile.left, -tile.top);
      for_each_near(grid_, buckets_.starts, 0, tile, [&](int k) {
        const int i = order_[k], soon = order_[vmin(k + kPrefetch, state_.count - 1)];
        __builtin_prefetch(boxes_ + soon), __builtin_prefetch(&gaussian(soon));
        const PixelBox shared = boxes_[i].clipped_to(tile);
        if (!shared.empty())
          splat<C>(gaussian(i).ellipse, gaussian(i).color, settings_.cutoff, shared, planes);
      });
      for (int y = tile.top; y <= tile.bottom; ++y) {
        for (int channel = 0; channel < C; ++channel) {
          const float *drawn = planes.at(0, y, channel), *wanted = target_.values + plane_offset(y, channel);
          float* out = row_of(y, channel);
          for (int x = tile.left; x <= tile.right; ++x) {
            out[x] = (drawn[x] - wanted[x]) * (weights ? weights[plane_offset(y, 0) + x] : 1.f);
          }
        }
      }
    });
  }

  FitTarget target_;
  FitSettings settings_;
  FitState state_ = {};
  LooseGrid grid_;
  CpuCountingSort buckets_;
  int *keys_, *order_;
  PixelBox* boxes_;
  Planes<C> gradient_;  // of the loss, by pixel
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

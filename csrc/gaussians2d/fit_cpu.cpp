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
  CpuFitter(Arena& arena, const FitTarget& target, const FitSettings& settings,
            const std::optional<RateSettings>& rate, int capacity)
      : target_(target),
        settings_(settings),
        rate_(rate),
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
      for (int i = begin; i < end; ++i) bin(i, {});
    });
    update_residual(device, {});
  }

  void run_steps(const Device& device, const StepPlan* plans, int steps) override {
    for (int k = 0; k < steps; ++k, ++state_.step) {
      const StepPlan& plan = plans[k];
      const float lr_scale = plan.lr_scale * adam_bias_correction(settings_, state_.step);
      const auto take_step = [&](Offset current, Offset next, float tolerance) {
        for_each_batch(device, [&](int begin, int end) {
          update(begin, end, current, lr_scale, tolerance);
          for (int i = begin; i < end; ++i) bin(i, next);
        });
        update_residual(device, next);
      };
      take_step({}, plan.subpixel, plan.rounding_tolerance);
      if (plan.subpixel.any()) take_step(plan.subpixel, {}, 0.f);
    }
  }

  void residual(const Device& device, float* out) override {
    if (target_.weights) {
      return render(device, {}, [&](int y, Span columns, Planes<C> rendered) {
        subtract_target(y, columns, rendered, nullptr,
                        [&](int channel) { return out + plane_offset(y, channel); });
      });
    }
    parallel_for(device.threads, C, [&](int channel) {
      for (int y = 0; y < target_.height; ++y) {
        std::copy_n(grad_image_.at(0, y, channel), target_.width, out + plane_offset(y, channel));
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
  bool is_frozen(int i) const { return rate_ && state_.frozen[i]; }

  template <class Body>
  void for_each_batch(const Device& device, const Body& body) {
    parallel_ranges(device.threads, state_.count, clamp(state_.count / kMinBatches, 1, kMaxBatch), body);
  }

  void bin(int i, Offset offset) {
    boxes_[i] = bounds(seen_from(offset, gaussian(i).ellipse), settings_.cutoff,
                       PixelBox::from_size(target_.width, target_.height));
    keys_[i] = grid_.key(0, boxes_[i]);
  }

  // Steps a batch of Gaussians, in several loops rather than one: Adam's vectorises, and the others' long
  // chains of divisions overlap.
  void update(int begin, int end, Offset offset, float lr_scale, float tolerance) {
    const FitSettings s = settings_;
    float directions[kMaxBatch * P];
    for (int i = begin; i < end; ++i) {
      const Gaussian<C> g = gaussian(i);
      float sums[kSums<C>] = {};
      if (!boxes_[i].empty() && !is_frozen(i))
        gather<C, false>(seen_from(offset, g.ellipse), g.color, s.cutoff, boxes_[i], grad_image_, sums);
      std::copy_n(sums, P, directions + (i - begin) * P);
    }
    for (int i = begin; i < end; ++i) {
      float* sums = directions + (i - begin) * P;
      if (rate_) {
        hold_amplitude(gaussian(i), sums);
        if (!offset.any()) add_rate_gradient(gaussian(i), *rate_, 1.f, sums);
      } else {
        to_luma_chroma<C>(sums);
      }
    }
    float* exp_avg = state_.moments + int64_t(begin) * P;
    float* exp_avg_sq = exp_avg + int64_t(state_.count) * P;
#pragma omp simd
    for (int k = 0; k < (end - begin) * P; ++k) {
      directions[k] = adam(directions[k], exp_avg[k], exp_avg_sq[k], s.beta1, s.beta2);
    }
    for (int i = begin; i < end; ++i) {
      const float* direction = directions + (i - begin) * P;
      if (!rate_) {
        apply_step(gaussian(i), direction, lr_scale, state_.count, s);
      } else if (!is_frozen(i)) {
        apply_rate_step(gaussian(i), direction, lr_scale, state_.count, s, *rate_);
        state_.frozen[i] = tolerance > 0.f && try_rounding(gaussian(i), tolerance, *rate_);
      }
    }
  }

  void update_residual(const Device& device, Offset offset) {
    counting_sort_.sort(keys_, state_.count, order_);
    render(device, offset, [&](int y, Span columns, Planes<C> rendered) {
      if (offset.any()) return subtract_subpixel_target(y, columns, rendered, offset);
      subtract_target(y, columns, rendered, target_.weights,
                      [&](int channel) { return grad_image_.at(0, y, channel); });
    });
  }

  // Renders each tile, and calls use_row(y, columns, planes) for each of its rows.
  template <class UseRow>
  void render(const Device& device, Offset offset, const UseRow& use_row) {
    const Tiling tiles = {target_.width, target_.height, kTileWidth, kTileHeight};
    parallel_for(device.threads, tiles.count(), [&](int task) {
      const PixelBox tile = tiles.tile(task);
      TileBuffer<C> buffer;
      const Planes<C> planes = buffer.planes().from(-tile.left, -tile.top);
      for_each_near(grid_, counting_sort_.starts, 0, tile, [&](int k) {
        const int i = order_[k], ahead = order_[vmin(k + kPrefetch, state_.count - 1)];
        __builtin_prefetch(boxes_ + ahead), __builtin_prefetch(&gaussian(ahead));
        const PixelBox clipped = boxes_[i].clipped_to(tile);
        if (clipped.empty()) return;
        splat<C>(seen_from(offset, gaussian(i).ellipse), gaussian(i).color, settings_.cutoff, clipped,
                 planes);
      });
      for (int y = tile.top; y <= tile.bottom; ++y) use_row(y, Span{tile.left, tile.right}, planes);
    });
  }

  // Writes weights · (render - target) to the rows that row_of(channel) returns.
  template <class RowOf>
  void subtract_target(int y, Span columns, Planes<C> planes, const float* weights,
                       const RowOf& row_of) const {
    for (int channel = 0; channel < C; ++channel) {
      const float *rendered = planes.at(0, y, channel), *expected = target_.values + plane_offset(y, channel);
      float* out = row_of(channel);
      for (int x = columns.first; x <= columns.last; ++x) {
        out[x] = (rendered[x] - expected[x]) * (weights ? weights[plane_offset(y, 0) + x] : 1.f);
      }
    }
  }

  // The same for a subpixel step, into the gradient image. Past the border, the border's pixels repeat.
  void subtract_subpixel_target(int y, Span columns, Planes<C> planes, Offset offset) const {
    const int width = target_.width;
    const auto subtract = [&](int x, auto read) {
      const auto row = [&](int dy, int channel) {
        return plane_offset(clamp(y + dy, 0, target_.height - 1), channel);
      };
      VFloat values[C];
      const VFloat weight = subpixel_sample<C>(
          offset, settings_.subpixel,
          [&](int channel, int dx, int dy) { return read(target_.values + row(dy, channel), x + dx); },
          [&](int dx, int dy) {
            return target_.weights ? read(target_.weights + row(dy, 0), x + dx) : broadcast(1.f);
          },
          values);
      for (int k = 0; k < C; ++k) {
        const VFloat residual = weight * (rk::load(planes.at(x, y, k)) - values[k]);
        store(grad_image_.at(x, y, k), zero_unless(kLaneIndex < float(width - x), residual));
      }
    };
    for (int x = columns.first; x <= columns.last; x += kLanes) {
      if (x >= kSubpixelReach && x + kLanes + kSubpixelReach <= width) {
        subtract(x, [](const float* row, int first) { return rk::load(row + first); });
      } else {
        subtract(x, [&](const float* row, int first) {
          return generate_vfloat([&](int lane) { return row[clamp(first + lane, 0, width - 1)]; });
        });
      }
    }
  }

  FitTarget target_;
  FitSettings settings_;
  std::optional<RateSettings> rate_;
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
                                                     const FitSettings& settings,
                                                     const std::optional<RateSettings>& rate,
                                                     int capacity) const {
  return with_constant<1, kChannelGroup>(target.channels, [&](auto channels) -> std::unique_ptr<Fitter> {
    return std::make_unique<CpuFitter<channels.value>>(arena, target, settings, rate, capacity);
  });
}

}  // namespace rk::gaussians2d

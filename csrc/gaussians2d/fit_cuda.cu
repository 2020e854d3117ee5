// The fused fit of 2D Gaussians on CUDA, one kernel a step: a thread group gathers its Gaussian's gradient
// from this step's residual, takes an Adam step, and splats it into the next step's residual. The residual is
// triple-buffered, the third buffer being reset meanwhile. There is no spatial binning; every few steps the
// Gaussians are sorted by size, to pick their thread groups.
#include "core/radix_sort.cuh"
#include "gaussians2d/fit.h"
#include "gaussians2d/fixed_point.cuh"
#include "gaussians2d/traversal.cuh"

namespace rk::gaussians2d {

using namespace cuda;

namespace {

// A size class spans a factor of √2 in area; class 0 is the largest. A stale class costs only time.
constexpr int kSizeClasses = 63, kStepsPerSort = 16;

// A warp serves the Gaussians under 2^kWarpAreaLog2 pixels, and 8 lanes those under 2^kSmallAreaLog2.
constexpr int kWarpAreaLog2 = 11, kSmallAreaLog2 = 7;
constexpr int kFirstWarpClass = kSizeClasses - 2 * kWarpAreaLog2;
constexpr int kFirstSmallClass = kSizeClasses - 2 * kSmallAreaLog2;

constexpr int kResetPerThread = 8;

// The threads in a block. The largest Gaussian sets how long a step takes, so where it can be very large the
// blocks are too.
int block_size(const FitTarget& target, const FitSettings& s) {
  constexpr int kMinBlockSize = 128, kMaxPixelsPerThread = 96;
  const float radius = s.cutoff * s.max_sigma, area = vmin(kPi * radius * radius, float(target.pixels()));
  int threads = kMinBlockSize;
  while (threads < kMaxBlockSize && area > float(threads * kMaxPixelsPerThread)) threads *= 2;
  return threads;
}

template <class Format>
struct Step {
  using Pixel = typename Format::Pixel;

  FitTarget target;
  FitSettings settings;
  RateSettings rate;
  FitState state;
  const int *order, *class_starts;
  const Pixel* neg_target;  // the residual of no Gaussians
  const Pixel* current;     // null to render the Gaussians without updating them
  const float* weights;     // of the current residual, or null
  Pixel *next, *spare;
  Offset current_offset, next_offset;
  float lr_scale, rounding_tolerance;
  int group_blocks;  // the blocks after these reset the spare
};

template <class Format>
__global__ void pack_target(FitTarget target, typename Format::Pixel* neg_target,
                            typename Format::Pixel* first) {
  const int64_t p = thread_index();
  if (p >= target.pixels()) return;
  float values[Format::C];
  for (int k = 0; k < Format::C; ++k) values[k] = target.values[k * target.pixels() + p];
  first[p] = neg_target[p] = Format::pack(-Format::kOne, values, Format::kHalf);
}

// Writes the residual of no Gaussians, and its weights, for a subpixel step.
template <class Format>
__global__ void pack_subpixel_target(FitTarget target, Offset offset, SubpixelSettings settings,
                                     typename Format::Pixel* residual, float* weights) {
  const int64_t p = thread_index();
  if (p >= target.pixels()) return;
  float values[Format::C];
  weights[p] = subpixel_sample<Format::C>(offset, settings, target.values, target.weights, target.width,
                                          target.height, int(p), values);
  residual[p] = Format::pack(-Format::kOne, values, Format::kHalf);
}

template <class Format>
__global__ void unpack_residual(const typename Format::Pixel* residual, int64_t pixels, float* out) {
  const int64_t p = thread_index();
  if (p >= pixels) return;
  float values[Format::C];
  Format::unpack(residual[p], values);
  for (int k = 0; k < Format::C; ++k) out[k * pixels + p] = values[k] / Format::kOne;
}

// Writes each Gaussian's size class as its sort key. Without `reclassify` it keeps the classes that a
// checkpoint held, clamped to the range that the sort takes.
template <int C>
__global__ void __launch_bounds__(kBlockSize)
    classify(FitState state, int capacity, float cutoff, bool reclassify, uint32_t* keys, RadixDigits digits,
             LookbackState* lookback) {
  __shared__ DigitHistogram histogram;
  histogram.clear();
  const int64_t i = thread_index();
  if (i == 0) lookback->num_unused = capacity - state.count;
  if (i < state.count) {
    const Ellipse e = reinterpret_cast<const Gaussian<C>*>(state.gaussians)[i].ellipse;
    const float area = kPi * cutoff * cutoff / (e.a * e.c);
    const int size_class =
        reclassify ? kSizeClasses - 1 - __float2int_rd(2.f * log2f(area)) : state.size_classes[i];
    histogram.add(digits, keys[i] = state.size_classes[i] = clamp(size_class, 0, kSizeClasses - 1));
  }
  histogram.flush(lookback);
}

// The exclusive prefix sum of the sort's counts, with a thread for each class.
__global__ void find_class_starts(const LookbackState* lookback, int* starts) {
  int start = 0;
  for (int k = 0; k < threadIdx.x; ++k) start += lookback->counts[0][k];
  starts[threadIdx.x] = start;
}

// The whole rows that the ellipse crosses; the traversal finds each one's span.
template <class Format>
__device__ PixelBox covered_rows(const Ellipse& e, const Step<Format>& step) {
  const Span rows = span_around(e.y, step.settings.cutoff / e.c, {0, step.target.height - 1});
  return {0, rows.first, step.target.width - 1, rows.last};
}

template <class Format>
struct WeightedPixel {
  typename Format::Pixel pixel;
  float weight;
};

// Gathers a Gaussian's gradient and takes its Adam step. Lane k of the group keeps the moments of parameter k
// (and of k + 8).
template <bool kRate, class Format, class ThreadGroup>
__device__ void update_gaussian(ThreadGroup group, const Step<Format>& step, int i, bool active,
                                Gaussian<Format::C>& g) {
  constexpr int C = Format::C, P = kParameters<C>, kRounds = kSums<C> / kSubwarpSize;
  const FitSettings& s = step.settings;
  const int lane = threadIdx.x % kSubwarpSize, width = step.target.width;
  float* exp_avg = step.state.moments + int64_t(i) * P + lane;
  float* exp_avg_sq = exp_avg + int64_t(step.state.count) * P;
  float m1[kRounds] = {}, m2[kRounds] = {};
  for (int k = 0; k < kRounds; ++k) {
    if (active && k * kSubwarpSize + lane < P)
      m1[k] = exp_avg[k * kSubwarpSize], m2[k] = exp_avg_sq[k * kSubwarpSize];
  }

  float sums[kSums<C>] = {};
  const Ellipse ellipse = seen_from(step.current_offset, g.ellipse);
  const PixelBox box = active ? covered_rows(ellipse, step) : PixelBox::none();
  const auto gather_with = [&](auto weight_at) {
    const auto read = [&](int x, int y, int ahead) {
      const int pixel = y * width + x;
      return WeightedPixel<Format>{(step.current + pixel)[ahead], weight_at(pixel + ahead)};
    };
    gather(group, ellipse, s.cutoff, box, read,
           [&](const WeightedPixel<Format>& sample, float u, float v, float q) {
             float residual[C];
             Format::unpack(sample.pixel, residual);
             add_pixel<C>(sums, g.color, u, v, falloff(q) * sample.weight, residual);
           });
  };
  if (step.weights) {
    gather_with([&](int pixel) { return step.weights[pixel]; });
  } else {
    gather_with([](int) { return 1.f; });
  }
  if constexpr (kRate) {
    hold_amplitude(g, sums);
    if (group.rank() == 0 && !step.current_offset.any()) add_rate_gradient(g, step.rate, Format::kOne, sums);
  } else {
    to_luma_chroma<C>(sums);
  }

#pragma unroll
  for (int k = 0; k < kRounds; ++k) {
    const float gradient = group.reduce_scatter(sums + k * kSubwarpSize) / Format::kOne;
    group.all_gather(adam(gradient, m1[k], m2[k], s.beta1, s.beta2), sums + k * kSubwarpSize);
    if (active && group.rank() < kSubwarpSize && k * kSubwarpSize + lane < P) {
      exp_avg[k * kSubwarpSize] = m1[k], exp_avg_sq[k * kSubwarpSize] = m2[k];
    }
  }
  if constexpr (kRate) {
    if (!active) return;
    apply_rate_step(g, sums, step.lr_scale, step.state.count, s, step.rate);
    if (step.rounding_tolerance > 0.f && try_rounding(g, step.rounding_tolerance, step.rate)) {
      if (group.rank() == 0) step.state.frozen[i] = 1;
    }
  } else {
    apply_step(g, sums, step.lr_scale, step.state.count, s);
  }
}

template <class Format, class ThreadGroup>
__device__ void splat(ThreadGroup group, const Step<Format>& step, const Gaussian<Format::C>& g) {
  float color[Format::C];
  for (int k = 0; k < Format::C; ++k) color[k] = g.color[k] * Format::kOne;
  const float cutoff = step.settings.cutoff;
  const Ellipse ellipse = seen_from(step.next_offset, g.ellipse);
  scatter(group, ellipse, cutoff, covered_rows(ellipse, step), [&](int x, int y, float q) {
    Format::add(step.next + (y * step.target.width + x), Format::pack(falloff(q), color));
  });
}

template <class Format>
__device__ void reset_spare(const Step<Format>& step) {
  const int64_t first = int64_t(blockIdx.x - step.group_blocks) * blockDim.x * kResetPerThread + threadIdx.x;
  typename Format::Pixel pixels[kResetPerThread];
  for (int k = 0; k < kResetPerThread; ++k)
    pixels[k] = step.neg_target[vmin(first + k * blockDim.x, step.target.pixels() - 1)];
  for (int k = 0; k < kResetPerThread; ++k) {
    if (first + k * blockDim.x < step.target.pixels()) step.spare[first + k * blockDim.x] = pixels[k];
  }
}

template <bool kRate, class Format>
__global__ void __launch_bounds__(kMaxBlockSize) fit_step_kernel(const __grid_constant__ Step<Format> step) {
  if (blockIdx.x >= step.group_blocks) return reset_spare(step);
  auto* gaussians = reinterpret_cast<Gaussian<Format::C>*>(step.state.gaussians);
  const int large_end = step.class_starts[kFirstWarpClass], medium_end = step.class_starts[kFirstSmallClass];
  for_each_thread_group(step.group_blocks, large_end, medium_end, step.state.count, [&](auto group, int k) {
    const bool active = k >= 0;
    const int i = active ? step.order[k] : 0;
    Gaussian<Format::C> g = {{0.f, 0.f, 1.f, 0.f, 1.f}};
    if (active) g = gaussians[i];
    if (step.current) {
      const bool moves = active && !(kRate && step.state.frozen[i]);
      update_gaussian<kRate>(group, step, i, moves, g);
      if (moves && group.rank() == 0) gaussians[i] = g;
    }
    if (active) splat(group, step, g);
  });
}

template <class Format>
class CudaFitter final : public Fitter {
 public:
  CudaFitter(Arena& arena, const FitTarget& target, const FitSettings& settings,
             const std::optional<RateSettings>& rate, int capacity)
      : target_(target),
        settings_(settings),
        rate_(rate),
        capacity_(capacity),
        by_size_(KeyIdArrays::allocate(arena, capacity)),
        sort_(arena, capacity, 0, std::bit_width(unsigned(kSizeClasses)), by_size_),
        class_starts_(arena.allocate<int>(kSizeClasses)),
        neg_target_(arena.allocate<Pixel>(target.pixels())),
        subpixel_weights_(arena.allocate<float>(target.pixels())) {
    for (Pixel*& residual : residuals_) residual = arena.allocate<Pixel>(target.pixels());
  }

  void load(const Device& device, const FitState& state) override {
    const Stream stream(device);
    state_ = state;
    sort_by_size(stream);
    stream.launch(pack_target<Format>, target_.pixels(), target_, neg_target_, residuals_[1]);
    launch_step(stream, nullptr, {}, {}, 0.f, 0.f);
  }

  void run_steps(const Device& device, const StepPlan* plans, int steps) override {
    const Stream stream(device);
    for (int k = 0; k < steps; ++k) {
      const StepPlan& plan = plans[k];
      const float lr_scale = plan.lr_scale * adam_bias_correction(settings_, state_.step);
      if (plan.subpixel.any()) {
        stream.launch(pack_subpixel_target<Format>, target_.pixels(), target_, plan.subpixel,
                      settings_.subpixel, residuals_[1], subpixel_weights_);
      }
      launch_step(stream, residuals_[0], {}, plan.subpixel, lr_scale, plan.rounding_tolerance);
      if (plan.subpixel.any()) launch_step(stream, residuals_[0], plan.subpixel, {}, lr_scale, 0.f);
      if (++state_.step % kStepsPerSort == 0) sort_by_size(stream);
    }
  }

  void residual(const Device& device, float* out) override {
    Stream(device).launch(unpack_residual<Format>, target_.pixels(), residuals_[0], target_.pixels(), out);
  }

 private:
  using Pixel = typename Format::Pixel;

  void sort_by_size(const Stream& stream) {
    const bool reclassify = state_.step % kStepsPerSort == 0;
    sort_.clear(stream);
    stream.launch(classify<Format::C>, vmax(state_.count, 1), state_, capacity_, settings_.cutoff, reclassify,
                  sort_.input().keys, sort_.digits, sort_.lookback);
    sort_.run(stream, true);
    stream.launch_blocks(find_class_starts, 1, kSizeClasses, sort_.lookback, class_starts_);
  }

  void launch_step(const Stream& stream, const Pixel* current, Offset current_offset, Offset next_offset,
                   float lr_scale, float tolerance) {
    const int threads = block_size(target_, settings_),
              group_blocks = blocks_for_groups(state_.count, threads);
    const Step<Format> step = {.target = target_,
                               .settings = settings_,
                               .rate = rate_.value_or(RateSettings{}),
                               .state = state_,
                               .order = by_size_.ids,
                               .class_starts = class_starts_,
                               .neg_target = neg_target_,
                               .current = current,
                               .weights = current_offset.any() ? subpixel_weights_ : target_.weights,
                               .next = residuals_[1],
                               .spare = residuals_[2],
                               .current_offset = current_offset,
                               .next_offset = next_offset,
                               .lr_scale = lr_scale,
                               .rounding_tolerance = tolerance,
                               .group_blocks = group_blocks};
    stream.launch_blocks(rate_ ? fit_step_kernel<true, Format> : fit_step_kernel<false, Format>,
                         group_blocks + ceil_div(target_.pixels(), threads * kResetPerThread), threads, step);
    std::rotate(residuals_, residuals_ + 1, residuals_ + 3);
  }

  FitTarget target_;
  FitSettings settings_;
  std::optional<RateSettings> rate_;
  FitState state_ = {};
  int capacity_;
  KeyIdArrays by_size_;
  CudaRadixSort sort_;
  int* class_starts_;
  Pixel* neg_target_;
  float* subpixel_weights_;
  Pixel* residuals_[3];  // this step's, the next one's (neg_target_ until then), and the spare
};

}  // namespace

template <>
std::unique_ptr<Fitter> FitKernels<Cuda>::make_fitter(Arena& arena, const FitTarget& target,
                                                      const FitSettings& settings,
                                                      const std::optional<RateSettings>& rate,
                                                      int capacity) const {
  if (target.channels == 3 && !target.high_precision) {
    return std::make_unique<CudaFitter<FixedPoint<3, 21>>>(arena, target, settings, rate, capacity);
  }
  return with_constant<1, kChannelGroup>(target.channels, [&](auto channels) -> std::unique_ptr<Fitter> {
    return std::make_unique<CudaFitter<FixedPoint<channels.value, 32>>>(arena, target, settings, rate,
                                                                        capacity);
  });
}

}  // namespace rk::gaussians2d

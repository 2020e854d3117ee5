// The rasteriser's maths: alpha-compositing one splat into one pixel, and the backward step that undoes it,
// on any number type of core/real.h.
//
// A pass composites up to C channels of colour, and the splats' depths as one more.
#pragma once

#include "core/channel_passes.h"
#include "gaussians3d/rasterize.h"

namespace rk::gaussians3d {

// Early termination: a pixel stops at the splat that would leave it no more transmittance than this, and does
// not composite that one.
constexpr float kMinTransmittance = 1e-4f;

// The splats' footprints for tile binning: the ellipse within which alpha reaches kMinAlpha.
struct Footprints {
  RasterizeInputs in;
  bool check_colors;

  RK_HD static Ellipse from_splat(const Splat& s) {
    constexpr float kSlack = 1e-3f;  // for rounding
    return {s.x - .5f, s.y - .5f, s.a, s.b, s.c, sqrtf(s.log_opacity - kLogMinAlpha + kSlack), s.depth};
  }

  RK_HD Ellipse operator()(int primitive) const {
    const Splat splat = in.splats[primitive];
    return from_splat(check_colors && splat.c > 0.f && !has_finite_color(primitive) ? Splat{} : splat);
  }

  void prefetch(int primitive) const { __builtin_prefetch(in.splats + primitive); }

  RK_HD bool has_finite_color(int primitive) const {
    const float* color =
        in.colors + size_t(primitive + in.color_offset(primitive / in.grid.count)) * in.channels;
    float zero = 0.f;
    for (int k = 0; k < in.channels; ++k) zero += color[k] - color[k];
    return zero == 0.f;
  }
};

// A list index, encoded as a float above the logarithm of any alpha. The encoding keeps the order.
constexpr uint32_t kFirstEncodedIndex = 0x43000000;  // 128
RK_HD float encode_list_index(int list_index) { return uint_as_float(kFirstEncodedIndex + list_index); }
RK_HD int decode_list_index(float encoded_index) {
  return int(float_as_uint(encoded_index) - kFirstEncodedIndex);
}

// A splat at one pixel. Where `power` is under kLogMinAlpha, `alpha` may be anything.
template <class T>
struct Sample {
  T power, alpha;  // alpha is 2^power, not yet capped
};

// A splat's factored conic, relative to an origin close to the pixels that it is composited into.
struct LocalConic {
  float a, b, c, u, v, log_opacity;

  // The origin is at (dx, dy) from the splat's centre.
  RK_HD static LocalConic from_splat(const Splat& s, float dx, float dy) {
    return {s.a, s.b, s.c, s.a * dx + s.b * dy, s.c * dy, s.log_opacity};
  }

  template <class T, class Y>
  RK_HD Sample<T> at(T x, Y y) const {
    const T u_here = a * x + (b * y + u);
    const Y v_here = c * y + v;
    const T power = (log_opacity - v_here * v_here) - u_here * u_here;
    return {power, vexp2(power)};
  }

  // Adds the absolute values of one pixel's gradients of the splat's x and y. `h` is as in PixelGrad.
  template <class T, class Y>
  RK_HD void add_absgrad(T x, Y y, T h, T* absgrad) const {
    const T u_here = a * x + (b * y + u), scaled = 2 * kLn2 * h;
    absgrad[0] += vabs(scaled * a * u_here), absgrad[1] += vabs(scaled * (b * u_here + c * (c * y + v)));
  }
};

// An entry of a tile list, staged for compositing. `values` is the pass's colour channels, and then depth.
template <int C>
struct alignas(16) StagedSplat {
  LocalConic local_conic;
  float values[C + 1];
  float encoded_index;

  RK_HD static StagedSplat padding() { return {.local_conic = {.log_opacity = 2 * kLogMinAlpha}}; }

  RK_HD static StagedSplat from_splat(const RasterizeInputs& in, ChannelRange channels, const Splat& splat,
                                      int color_row, int list_index, float dx, float dy) {
    StagedSplat staged = {.local_conic = LocalConic::from_splat(splat, dx, dy),
                          .encoded_index = encode_list_index(list_index)};
    const float* color = in.colors + size_t(color_row) * in.channels + channels.first;
    for (int k = 0; k < C; ++k) staged.values[k] = k < channels.count ? color[k] : 0.f;
    staged.values[C] = splat.depth;
    return staged;
  }
};

// A pixel's state in the forward pass, front to back.
template <class T, int C>
struct ForwardState {
  T transmittance;
  // The lowest power that is composited. On stopping it becomes that splat's encoded index, which no power
  // reaches.
  T threshold;
  T sums[C + 1];
  T weight_sum;  // 1 - transmittance is too coarse to divide a faint pixel's depth by

  template <class Mask>
  RK_HD static ForwardState initial(Mask inside) {
    ForwardState state = ForwardState();
    state.transmittance = broadcast<T>(1.f);
    state.threshold = inside ? broadcast<T>(kLogMinAlpha) : broadcast<T>(encode_list_index(0));
    return state;
  }

  RK_HD auto stopped() const { return threshold > 1.f; }

  // Stops at a splat that is not nearer than the limit. Padding comes only after the last splat.
  RK_HD void stop_at_depth(const StagedSplat<C>& staged, T depth_limit) {
    threshold =
        staged.values[C] >= depth_limit && !stopped() ? broadcast<T>(staged.encoded_index) : threshold;
  }

  template <bool WithDepth>
  RK_HD void composite(const StagedSplat<C>& staged, const Sample<T>& sample) {
    const T alpha = vmin(sample.alpha, broadcast<T>(kMaxAlpha));
    const T candidate_weight = sample.power >= threshold ? multiply_rn(alpha, transmittance) : T{};
    const auto stops = transmittance - candidate_weight <= kMinTransmittance;
    const T weight = stops ? T{} : candidate_weight;
    threshold = stops ? broadcast<T>(staged.encoded_index) : threshold;
    add<WithDepth>(staged, weight);
  }

  // The same in fewer instructions, unless it leaves a transmittance of kMinTransmittance or less.
  template <bool WithDepth>
  RK_HD void composite_unchecked(const StagedSplat<C>& staged, const Sample<T>& sample) {
    const T weight = multiply_rn(vmin(sample.alpha, kMaxAlpha), transmittance);
#ifdef __CUDA_ARCH__
    // `add`, predicated by hand: the compiler would branch around more than four instructions.
    if constexpr (WithDepth && C == 3) {
      asm("{ .reg .pred p; setp.ge.ftz.f32 p, %6, %7;"
          "@p sub.rn.ftz.f32 %0, %0, %8; @p add.rn.ftz.f32 %1, %1, %8;"
          "@p fma.rn.ftz.f32 %2, %8, %9, %2; @p fma.rn.ftz.f32 %3, %8, %10, %3;"
          "@p fma.rn.ftz.f32 %4, %8, %11, %4; @p fma.rn.ftz.f32 %5, %8, %12, %5; }"
          : "+f"(transmittance), "+f"(weight_sum), "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "f"(sample.power), "f"(threshold), "f"(weight), "f"(staged.values[0]), "f"(staged.values[1]),
            "f"(staged.values[2]), "f"(staged.values[3]));
      return;
    }
#endif
    if (sample.power >= threshold) add<WithDepth>(staged, weight);
  }

  template <bool WithDepth>
  RK_HD void add(const StagedSplat<C>& staged, T weight) {
    transmittance -= weight;
    if (WithDepth) weight_sum += weight;
    for (int k = 0; k < C + WithDepth; ++k) sums[k] += weight * staged.values[k];
  }

  // Turns the state of a part of the list that was composited by itself into what it adds behind this
  // transmittance.
  RK_HD void attenuate(T transmittance_in_front) {
    transmittance *= transmittance_in_front, weight_sum *= transmittance_in_front;
    for (T& sum : sums) sum *= transmittance_in_front;
  }

  // Adds the next part of the list, whose state has been attenuated.
  RK_HD void append(const ForwardState& part) {
    transmittance = part.transmittance, threshold = part.threshold, weight_sum += part.weight_sum;
    for (int k = 0; k <= C; ++k) sums[k] += part.sums[k];
  }

  // Writes the pixel's outputs and saved state. `read` extracts this pixel's float from a T, and `end` is
  // that of the tile's list.
  template <class Read>
  RK_HD void write(const RasterizeInputs& in, ChannelRange channels, int image, size_t pixel, int end,
                   const RasterizeOutputs& out, Read read) const {
    const float final_transmittance = read(transmittance);
    for (int k = 0; k < C; ++k) {
      if (k >= channels.count) break;
      const int channel = channels.first + k;
      const float background = in.backgrounds ? in.backgrounds[size_t(image) * in.channels + channel] : 0.f;
      out.color[pixel * in.channels + channel] = read(sums[k]) + final_transmittance * background;
    }
    if (channels.first > 0) return;
    if (out.alpha) out.alpha[pixel] = 1.f - final_transmittance;
    if (out.depth) {
      out.depth[pixel] = out.states.depth[pixel] =
          final_transmittance < 1.f ? read(sums[C]) / read(weight_sum) : 0.f;
    }
    out.states.transmittance[pixel] = final_transmittance;
    out.states.stop_index[pixel] = read(threshold) > 1.f ? read(threshold) : encode_list_index(end);
  }
};

// One pixel's contribution to the gradient of one splat.
template <class T>
struct PixelGrad {
  T h;       // the gradient of ln(alpha)
  T weight;  // times the pixel's grad_output, the gradient of the splat's values
};

// A pixel's state in the backward pass, back to front. Its value is that of the splats in front, plus the
// transmittance T times the current splat composited over all that is behind.
// So alpha's gradient is T (values - behind) · grad_output.
template <class T, int C>
struct BackwardState {
  T transmittance, stop_index;
  T behind;  // dotted with grad_output
  T grad_output[C + 1];

  // The state of a pixel that contributes to no gradient.
  RK_HD static BackwardState outside() {
    BackwardState state = BackwardState();
    state.stop_index = broadcast<T>(encode_list_index(0));
    return state;
  }

  template <bool WithDepth>
  RK_HD PixelGrad<T> backward_step(const StagedSplat<C>& staged, const Sample<T>& sample) {
    const auto composited = sample.power >= kLogMinAlpha && staged.encoded_index < stop_index;
    const T alpha = composited ? vmin(sample.alpha, broadcast<T>(kMaxAlpha)) : T{};
    T difference = -behind;
    for (int k = 0; k < C + WithDepth; ++k) difference += staged.values[k] * grad_output[k];
    transmittance /= 1.f - alpha;
    behind += alpha * difference;
    const T weight = composited ? alpha * transmittance : T{};
    return {alpha < kMaxAlpha ? weight * difference : T{}, weight};
  }

  // The same in fewer instructions, for a splat whose alpha is nowhere capped, in front of the pixel's stop,
  // and a transmittance that is no NaN.
  template <bool WithDepth>
  RK_HD PixelGrad<T> unchecked_step(const StagedSplat<C>& staged, const Sample<T>& sample) {
    const T alpha = sample.power >= kLogMinAlpha ? sample.alpha : T{};
    T difference = -behind;
    for (int k = 0; k < C + WithDepth; ++k) difference += staged.values[k] * grad_output[k];
    transmittance /= 1.f - alpha;
    behind += alpha * difference;
    const T weight = alpha * transmittance;
    return {weight * difference, weight};
  }

  // Moves the state from behind the last splat to a point of the list, given the transmittance there and the
  // sums of the splats behind that.
  RK_HD void skip_to(T transmittance_there, const T* sums_behind) {
    if (!(transmittance > 0.f)) return;
    T total = transmittance * behind;
    for (int k = 0; k <= C; ++k) total += sums_behind[k] * grad_output[k];
    transmittance = transmittance_there, behind = total / transmittance_there;
  }
};

// Returns a pixel's state behind its last splat. Alpha is treated as a channel in which the background is -1
// and the splats are 0. Depth is its sum divided by alpha.
template <int C>
RK_HD BackwardState<float, C> init_backward_state(const RasterizeInputs& in, ChannelRange channels, int image,
                                                  size_t pixel, const RasterizeGradients& grad) {
  BackwardState<float, C> state = {grad.states.transmittance[pixel], grad.states.stop_index[pixel]};
  for (int k = 0; k < C; ++k) {
    if (k >= channels.count || !grad.color) break;
    const int channel = channels.first + k;
    state.grad_output[k] = grad.color[pixel * in.channels + channel];
    if (in.backgrounds)
      state.behind += state.grad_output[k] * in.backgrounds[size_t(image) * in.channels + channel];
  }
  // A pixel that composited nothing propagates nothing, not even the NaN of a loss that divides by its alpha.
  if (state.transmittance == 1.f) return BackwardState<float, C>::outside();
  if (channels.first == 0 && grad.alpha) state.behind -= grad.alpha[pixel];
  if (channels.first == 0 && grad.depth) {
    state.grad_output[C] = grad.depth[pixel] / (1.f - state.transmittance);
    state.behind += state.grad_output[C] * grad.states.depth[pixel];
  }
  // A gradient that is not finite would turn the zero weights of the pixel's neighbours' splats into NaN. So
  // it is carried in the transmittance instead, which reaches only the splats that the pixel composited.
  float total = state.behind;
  for (int k = 0; k < C; ++k) total += state.grad_output[k];
  if (!is_finite(total)) state = {NAN, state.stop_index};
  return state;
}

// What a pass computes, at compile time.
template <bool WithDepth, bool HasDepthLimits>
struct ForwardOptions {
  static constexpr bool kWithDepth = WithDepth, kHasDepthLimits = HasDepthLimits;
};

template <bool WithDepth, bool WithAbsgrad>
struct BackwardOptions {
  static constexpr bool kWithDepth = WithDepth, kWithAbsgrad = WithAbsgrad;
};

// These call body(options). Only a pass of up to three channels has variants without depth.
template <int C, class Body>
auto with_options(const RasterizeInputs& in, const RasterizeOutputs& out, Body body) {
  if (in.depth_limits) return body(ForwardOptions<true, true>{});
  return out.depth ? body(ForwardOptions<true, false>{}) : body(ForwardOptions<(C > 3), false>{});
}

template <int C, class Body>
auto with_options(const RasterizeGradients& grad, Body body) {
  if (grad.absgrad)
    return grad.depth ? body(BackwardOptions<true, true>{}) : body(BackwardOptions<(C > 3), true>{});
  return grad.depth ? body(BackwardOptions<true, false>{}) : body(BackwardOptions<(C > 3), false>{});
}

// The sums of h times powers of x and y, about a LocalConic's origin. They are all that its gradient needs.
enum Moment { kOne, kX, kY, kXX, kXY, kYY, kMoments };

// A splat's gradient from its moments `m`. As ln(alpha) = ln 2 (log_opacity - u² - v²), each pixel gives u
// the gradient -2 ln 2 h u, and v likewise.
RK_HD Splat local_conic_vjp(const LocalConic& f, float dx, float dy, const float* m, float grad_depth) {
  constexpr float k = -2 * kLn2;
  const float u = k * (f.u * m[kOne] + f.a * m[kX] + f.b * m[kY]), v = k * (f.v * m[kOne] + f.c * m[kY]);
  const float ux = k * (f.u * m[kX] + f.a * m[kXX] + f.b * m[kXY]);
  const float uy = k * (f.u * m[kY] + f.a * m[kXY] + f.b * m[kYY]), vy = k * (f.v * m[kY] + f.c * m[kYY]);
  return {.x = -f.a * u,
          .y = -f.b * u - f.c * v,
          .a = ux + dx * u,
          .b = uy + dy * u,
          .c = vy + dy * v,
          .log_opacity = kLn2 * m[kOne],
          .depth = grad_depth};
}

}  // namespace rk::gaussians3d

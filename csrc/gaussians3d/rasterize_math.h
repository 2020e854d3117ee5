// Blending one splat into one pixel and taking it out again, on any number type of core/real.h.
//
// A pass blends up to C channels of colour, and the splats' depths as one more.
#pragma once

#include "core/channel_passes.h"
#include "gaussians3d/rasterize.h"

namespace rk::gaussians3d {

// A pixel stops at the splat that would leave it no more than this, and does not blend that one.
constexpr float kMinTransmittance = 1e-4f;

// What binning sees of the splats: the ellipse within which alpha reaches kMinAlpha.
struct Footprints {
  RasterizeInputs in;
  bool check_colors;

  RK_HD static Ellipse of(const Splat& s) {
    constexpr float kSlack = 1e-3f;  // for rounding
    return {s.x - .5f, s.y - .5f, s.a, s.b, s.c, sqrtf(s.log_opacity - kLogMinAlpha + kSlack), s.depth};
  }

  RK_HD Ellipse operator()(int item) const {
    const Splat splat = in.splats[item];
    return of(check_colors && splat.c > 0.f && !has_finite_color(item) ? Splat{} : splat);
  }

  void prefetch(int item) const { __builtin_prefetch(in.splats + item); }

  RK_HD bool has_finite_color(int item) const {
    const float* color = in.colors + size_t(item + in.color_shift(item / in.grid.count)) * in.channels;
    float zero = 0.f;
    for (int k = 0; k < in.channels; ++k) zero += color[k] - color[k];
    return zero == 0.f;
  }
};

// A place in the lists, as a float above the logarithm of any alpha. Later places have larger marks.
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

// A splat's shape around an origin close to the pixels that it is blended into.
struct LocalConic {
  float a, b, c, u, v, log_opacity;

  // The origin is at (dx, dy) from the splat's centre.
  RK_HD static LocalConic from_splat(const Splat& s, float dx, float dy) {
    return {s.a, s.b, s.c, s.a * dx + s.b * dy, s.c * dy, s.log_opacity};
  }

  template <class T>
  RK_HD Sample<T> at(T x, float y) const {
    const T u_here = a * x + (b * y + u);
    const float v_here = c * y + v;
    const T power = (log_opacity - v_here * v_here) - u_here * u_here;
    return {power, vexp2(power)};
  }

  // Adds the magnitudes of one pixel's gradients of the splat's x and y.
  template <class T>
  RK_HD void add_pull(T x, float y, T h, T* pull) const {
    const T u_here = a * x + (b * y + u), scaled = 2 * kLn2 * h;
    pull[0] += vabs(scaled * a * u_here), pull[1] += vabs(scaled * (b * u_here + c * (c * y + v)));
  }
};

// An entry of a list, ready for the pixels.
template <int C>
struct alignas(16) Layer {
  LocalConic local_conic;
  float encoded_index;
  float values[C + 1];

  RK_HD static Layer blank() { return {.local_conic = {.log_opacity = 2 * kLogMinAlpha}}; }

  RK_HD static Layer of(const RasterizeInputs& in, ChannelRange channels, const Splat& splat, int color_row,
                        int list_index, float dx, float dy) {
    Layer layer = {LocalConic::from_splat(splat, dx, dy), encode_list_index(list_index)};
    const float* color = in.colors + size_t(color_row) * in.channels + channels.first;
    for (int k = 0; k < C; ++k) layer.values[k] = k < channels.count ? color[k] : 0.f;
    layer.values[C] = splat.depth;
    return layer;
  }
};

template <class T, int C>
struct Blending {
  T transmittance;
  // The least power that is blended. On stopping it becomes that layer's mark, which no power reaches.
  T threshold;
  T sums[C + 1];
  T coverage;  // the weights' sum: 1 - transmittance is too coarse to divide a faint pixel's depth by

  template <class Mask>
  RK_HD static Blending start(Mask inside) {
    Blending state = Blending();
    state.transmittance = broadcast<T>(1.f);
    state.threshold = inside ? broadcast<T>(kLogMinAlpha) : broadcast<T>(encode_list_index(0));
    return state;
  }

  RK_HD auto stopped() const { return threshold > 1.f; }

  // Stops at a layer that is not nearer than the limit. Blank ones come only after the last.
  RK_HD void stop_at(const Layer<C>& layer, T limit) {
    threshold = layer.values[C] >= limit && !stopped() ? broadcast<T>(layer.encoded_index) : threshold;
  }

  RK_HD void add(const Layer<C>& layer, const Sample<T>& sample) {
    const T alpha = vmin(sample.alpha, broadcast<T>(kMaxAlpha));
    const T offered = sample.power >= threshold ? alpha * transmittance : T{};
    const auto stops = transmittance - offered <= kMinTransmittance;
    const T weight = stops ? T{} : offered;
    threshold = stops ? broadcast<T>(layer.encoded_index) : threshold;
    transmittance -= weight, coverage += weight;
    for (int k = 0; k <= C; ++k) sums[k] += weight * layer.values[k];
  }

  // `read` picks this pixel's float from a T, and `end` is that of the tile's list.
  template <class Read>
  RK_HD void write(const RasterizeInputs& in, ChannelRange channels, int image, size_t pixel, int end,
                   const RasterizeOutputs& out, Read read) const {
    const float through = read(transmittance);
    for (int k = 0; k < C; ++k) {
      if (k >= channels.count) break;
      const int channel = channels.first + k;
      const float background = in.backgrounds ? in.backgrounds[size_t(image) * in.channels + channel] : 0.f;
      out.color[pixel * in.channels + channel] = read(sums[k]) + through * background;
    }
    if (channels.first > 0) return;
    out.alpha[pixel] = 1.f - through;
    out.depth[pixel] = out.states.depth[pixel] = through < 1.f ? read(sums[C]) / read(coverage) : 0.f;
    out.states.transmittance[pixel] = through;
    out.states.stop[pixel] = read(threshold) > 1.f ? read(threshold) : encode_list_index(end);
  }
};

// What one pixel gives to the gradient of one layer.
template <class T>
struct Share {
  T h;       // the gradient of ln(alpha)
  T weight;  // times the pixel's gradient, that of the layer's values
};

// A pixel on the way from back to front. Its value is that of the layers in front, plus T times a blend of
// the current layer over all that is behind. So alpha's gradient is T (layer - behind) · upstream.
template <class T, int C>
struct Unblending {
  T transmittance, stop;
  T behind;  // dotted with upstream
  T upstream[C + 1];

  // One that takes part in nothing.
  RK_HD static Unblending outside() {
    Unblending state = Unblending();
    state.stop = broadcast<T>(encode_list_index(0));
    return state;
  }

  RK_HD Share<T> remove(const Layer<C>& layer, const Sample<T>& sample) {
    const auto blended = sample.power >= kLogMinAlpha && layer.encoded_index < stop;
    const T alpha = blended ? vmin(sample.alpha, broadcast<T>(kMaxAlpha)) : T{};
    T contrast = -behind;
    for (int k = 0; k <= C; ++k) contrast += layer.values[k] * upstream[k];
    transmittance /= 1.f - alpha;
    behind += alpha * contrast;
    const T weight = blended ? alpha * transmittance : T{};
    return {alpha < kMaxAlpha ? weight * contrast : T{}, weight};
  }
};

// Alpha is a channel in which the background is -1 and the layers are 0. Depth is its sum divided by alpha.
template <int C>
RK_HD Unblending<float, C> resume_pixel(const RasterizeInputs& in, ChannelRange channels, int image,
                                        size_t pixel, const RasterizeGradients& grad) {
  Unblending<float, C> state = {grad.states.transmittance[pixel], grad.states.stop[pixel]};
  for (int k = 0; k < C; ++k) {
    if (k >= channels.count || !grad.color) break;
    const int channel = channels.first + k;
    state.upstream[k] = grad.color[pixel * in.channels + channel];
    if (in.backgrounds)
      state.behind += state.upstream[k] * in.backgrounds[size_t(image) * in.channels + channel];
  }
  // A pixel that blended nothing passes nothing on, not even the NaN of a loss that divides by its alpha.
  if (state.transmittance == 1.f) return Unblending<float, C>::outside();
  if (channels.first == 0 && grad.alpha) state.behind -= grad.alpha[pixel];
  if (channels.first == 0 && grad.depth) {
    state.upstream[C] = grad.depth[pixel] / (1.f - state.transmittance);
    state.behind += state.upstream[C] * grad.states.depth[pixel];
  }
  // A gradient that is not finite would turn the zero weights of the pixel's neighbours' splats into NaN. So
  // it travels in the transmittance instead, which reaches only the splats that the pixel blended.
  float total = state.behind;
  for (int k = 0; k < C; ++k) total += state.upstream[k];
  if (!is_finite(total)) state = {NAN, state.stop};
  return state;
}

// The sums of h times powers of x and y, about a falloff's origin. They are all that its gradient needs.
enum Moment { kOne, kX, kY, kXX, kXY, kYY, kMoments };

// As ln(alpha) = ln 2 (log_opacity - u² - v²), each pixel gives u the gradient -2 ln 2 h u, and v likewise.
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

// The passes that differentiate points, for the drivers of unsorted_raster/op.h.
//
// First each pixel leaves, for each of its fragments, the weight and the gradient of the alpha. Then each
// point looks for itself among the fragments of the pixels that it covers, and sums what it finds.
#pragma once

#include "points/forward.h"
#include "unsorted_raster/grad_sums.h"

namespace rk::points {

// What a fragment's weight multiplies to give the gradients of its features and its depth.
template <class T>
struct alignas(4 * sizeof(T)) Pull {
  T head[kHead], depth;
};

struct alignas(8) Share {
  float weight, grad_alpha;
};

template <class T>
struct Shares {
  Share of[Stamp<T>::kSize];
};

template <class T>
struct Upstream {
  Planes<Pull<T>> pulls;
  Planes<T> tail;
  Planes<Shares<T>> shares;  // a plane for each slot
  Sums* sums;

  Upstream(Arena& arena, const Inputs& in)
      : pulls(arena, Stamp<T>::count(in.dims), 1),
        tail(arena, pulls.stamps, in.tail()),
        shares(arena, pulls.stamps, in.slots),
        sums(arena.allocate<Sums>(in.dims.primitives())) {}
};

// Leaves the shares and the pull of one pixel.
template <class T>
class PixelShares {
 public:
  RK_HD PixelShares(const Inputs& in, const Gradients& grad, const Stamp<T>& stamp, int lane, size_t pixel)
      : in_(in), grad_(grad), stamp_(stamp), lane_(lane), pixel_(pixel) {
    for (int c = 0; c < kHead; ++c) head_[c] = grad_color(c);
  }

  RK_HD void write(int mode, const SavedForBackward<T>& kept, const Upstream<T>& upstream,
                   Pull<T>& pull) const {
    const auto share = [&](int slot) -> Share& { return upstream.shares.at(stamp_, slot).of[lane_]; };

    // On the way out, the first share of each full round holds the transmittance before it.
    Compositor compositor;
    Round round;
    float value = 0.f, through;
    int first = 0;
    for (;; first += kRound) {
      round = read(kept, first), through = compositor.through;
      for (int j = 0; j < kRound; ++j) {
        if (j < round.count)
          value += compositor.add(mode, round.alphas[j], round.depths[j]) * round.values[j];
      }
      if (round.count < kRound || first + kRound >= in_.slots) break;
      share(first).weight = through;
    }

    const float scale = compositor.scale(mode), mean_offset = compositor.mean_offset();
    const float mean_value = mode == kNorm && compositor.weight >= kMinSum ? value * scale : 0.f;
    const float by_depth =
        grad_.depth && compositor.has_depth() ? grad_.depth[pixel_] / compositor.weight : 0.f;
    for (int c = 0; c < kHead; ++c) lane(pull.head[c], lane_) = scale * head_[c];
    for (int c = 0; c < in_.tail(); ++c)
      lane(upstream.tail.at(stamp_, c), lane_) = scale * grad_color(kHead + c);
    lane(pull.depth, lane_) = by_depth;
    if (grad_.exposure) grad_.exposure[pixel_] = !compositor.covered();

    // On the way back, `behind` is the loss's change with the light that passes the fragment. The pixel's
    // alpha is a channel in which the background is -1. This divides by no 1 - alpha, which may be zero.
    float behind = grad_.alpha ? -grad_.alpha[pixel_] : 0.f;
    for (;; first -= kRound, round = read(kept, first), through = share(first).weight) {
      float throughs[kRound];
      for (int j = 0; j < kRound; ++j) throughs[j] = through, through *= 1.f - round.alphas[j];
      for (int j = kRound - 1; j >= 0; --j) {
        if (j >= round.count) continue;
        const float alpha = round.alphas[j], offset = round.depths[j] - compositor.front;
        const float grad_weight = scale * (round.values[j] - mean_value) + by_depth * (offset - mean_offset);
        const float contrast = (mode == kAlpha ? grad_weight : 0.f) - behind;
        share(first + j) = mode == kAlpha ? Share{alpha * throughs[j], throughs[j] * contrast}
                                          : Share{alpha, throughs[j] * contrast + grad_weight};
        behind += alpha * contrast;
      }
      if (first == 0) break;
    }
  }

 private:
  struct Round {
    float alphas[kRound], depths[kRound];
    float values[kRound];  // the features, dotted with the colour's gradient
    int count;
  };

  RK_HD float grad_color(int channel) const {
    return grad_.color && channel < in_.channels ? grad_.color[pixel_ * in_.channels + channel] : 0.f;
  }

  RK_HD Round read(const SavedForBackward<T>& kept, int first_slot) const {
    const Slots<T> slots = kept.table.round(stamp_, first_slot);
    Round round = {};
    for (int j = 0; j < kRound; ++j) {
      const int item = lane(slots.items[j], lane_);
      if (item < 0) continue;
      const Point point = kept.records[item];
      round.alphas[j] = point.alpha(point.disc.distance2(lane(stamp_.x(), lane_), lane(stamp_.y(), lane_)));
      round.depths[j] = point.disc.depth, ++round.count;
      for (int c = 0; c < kHead; ++c) round.values[j] += head_[c] * point.features[c];
    }
    for (int c = kHead; c < in_.channels; ++c) {
      for (int j = 0; j < kRound; ++j) {
        if (j < round.count)
          round.values[j] += grad_color(c) * in_.features_of(lane(slots.items[j], lane_))[c];
      }
    }
    return round;
  }

  const Inputs& in_;
  const Gradients& grad_;
  Stamp<T> stamp_;
  int lane_;
  size_t pixel_;
  float head_[kHead];
};

template <class T>
struct Preparation {
  Inputs in;
  int mode;
  SavedForBackward<T> kept;
  Upstream<T> upstream;
  Gradients grad;

  RK_HD void operator()(const Stamp<T>& stamp) const {
#ifndef __CUDACC__
    for (const VInt& items : kept.table.round(stamp, 0).items) {
      for (int k = 0; k < kLanes; ++k) __builtin_prefetch(kept.records + vmax(items[k], 0));
    }
#endif
    Pull<T> pull = Pull<T>();
    stamp.each_pixel(in.dims, [&](int k, size_t pixel) {
      PixelShares<T>(in, grad, stamp, k, pixel).write(mode, kept, upstream, pull);
    });
    upstream.pulls.at(stamp) = pull;
  }
};

// A point's fragments as the forward pass listed them.
template <class T>
struct Replay {
  struct Entry {
    Point point;
    int item;
  };

  const Point* records;
  SlotTable<T> table;
  Planes<Shares<T>> shares;

  RK_HD Entry entry(int item) const { return {records[item], item}; }

  // Zero where there is no slot.
  RK_HD void read(const Stamp<T>& stamp, IndexOf<T> slots, T& weight, T& grad_alpha) const {
    Share own[Stamp<T>::kSize];
    for (int k = 0; k < Stamp<T>::kSize; ++k) {
      own[k] = lane(slots, k) >= 0 ? shares.at(stamp, lane(slots, k)).of[k] : Share{};
    }
    weight = Lanes<T>::from([&](int k) { return own[k].weight; });
    grad_alpha = Lanes<T>::from([&](int k) { return own[k].grad_alpha; });
  }

  RK_HD T weight(const Entry& entry, const Stamp<T>& stamp) const {
    T weight, grad_alpha;
    read(stamp, table.find(stamp, entry.item), weight, grad_alpha);
    return weight;
  }
};

// Gathers the sums of unsorted_raster/grad_sums.h, with the gradients of the disc's x, y and depth, and its
// radius's over r.
template <class T>
struct FragmentGather : Replay<T> {
  using typename Replay<T>::Entry;

  Inputs in;
  Planes<Pull<T>> pulls;
  const float *grad_depths, *grad_distances2;
  Sums* totals;

  RK_HD void add(const Entry& entry, const Stamp<T>& stamp, T* sums) const {
    const IndexOf<T> slots = this->table.find(stamp, entry.item);
    const auto found = slots >= 0;
    if (!any(found)) return;
    const Disc& disc = entry.point.disc;
    T weight, grad_alpha;
    this->read(stamp, slots, weight, grad_alpha);
    const Pull<T> pull = pulls.at(stamp);
    const auto weighted = [&](T value) { return found ? weight * value : T{}; };

    const float inverse = 1.f / disc.limit;
    const T fall = found ? disc.distance2(stamp.x(), stamp.y()) * inverse : T{};
    const T slope = grad_alpha * (entry.point.opacity * inverse);
    const T grad_distance2 = listed(grad_distances2, stamp, slots) - slope;
    sums[kX] += 2.f * grad_distance2 * (disc.x - stamp.x());
    sums[kY] += 2.f * grad_distance2 * (disc.y - stamp.y());
    sums[kZ] += weighted(pull.depth) + listed(grad_depths, stamp, slots);
    sums[kRadius] += 2.f * slope * fall, sums[kOpacity] += grad_alpha * (1.f - fall);
    for (int c = 0; c < kHead; ++c) sums[kFeatures + c] += weighted(pull.head[c]);
  }

  RK_HD void store(int item, int k, float total) const { totals[item].of[k] = total; }

 private:
  RK_HD T listed(const float* list, const Stamp<T>& stamp, IndexOf<T> slots) const {
    T values = T{};
    if (!list) return values;
    stamp.each_pixel(in.dims, [&](int k, size_t pixel) {
      if (lane(slots, k) >= 0) lane(values, k) = list[pixel * in.slots + lane(slots, k)];
    });
    return values;
  }
};

struct Unprojection {
  Inputs in;
  const Point* records;
  const Sums* sums;
  Gradients grad;

  RK_HD void operator()(const Camera<float>& camera, int item, Camera<float>& grad_camera) const {
    const bool drawn = records[item].drawn();
    Sums own = drawn ? sums[item] : Sums{};
    Float3 position = {};
    if (drawn) {
      const Float3 world = in.position(item);
      Float3 center = project_point_vjp(in.cameras, camera, camera.to_camera(world),
                                        {{own.of[kX], own.of[kY]}}, grad_camera);
      center.z += own.of[kZ];
      position = camera.to_camera_vjp(world, center, grad_camera);
      own.of[kRadius] *= in.radii[item];
    }
    write_gradients(in, grad, item, drawn, position, own);
  }
};

}  // namespace rk::points

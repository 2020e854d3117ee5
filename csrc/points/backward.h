// The passes that differentiate points, for the drivers of surfaces/op.h.
//
// First each pixel leaves, for each of its fragments, the weight and the gradient of the alpha. Then each point
// looks for itself among the fragments of the pixels that it covers, and sums what it finds.
#pragma once

#include "points/forward.h"
#include "surfaces/sums.h"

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
      : pulls(arena, Stamp<T>::count(in.canvas), 1),
        tail(arena, pulls.stamps, in.tail()),
        shares(arena, pulls.stamps, in.slots),
        sums(arena.take<Sums>(in.canvas.items())) {}
};

template <class T>
struct Preparation {
  Inputs in;
  int mode;
  const Point* records;
  SlotTable<T> table;
  Upstream<T> upstream;
  Gradients grad;

  RK_HD void operator()(const Stamp<T>& stamp) const {
    Pull<T> pull = Pull<T>();
    stamp.each_pixel(in.canvas, [&](int k, size_t pixel) { prepare(stamp, k, pixel, pull); });
    upstream.pulls.at(stamp) = pull;
  }

 private:
  struct Fragment {
    float alpha, depth;
    float value;  // its features, dotted with the colour's gradient
  };

  RK_HD float grad_color(size_t pixel, int channel) const {
    return grad.color && channel < in.channels ? grad.color[pixel * in.channels + channel] : 0.f;
  }

  RK_HD void prepare(const Stamp<T>& stamp, int k, size_t pixel, Pull<T>& pull) const {
    const float x = lane(stamp.x(), k), y = lane(stamp.y(), k);
    float head[kHead];
    for (int c = 0; c < kHead; ++c) head[c] = grad_color(pixel, c);
    const auto fragment_of = [&](int item) {
      const Point point = records[item];
      float value = 0.f;
      for (int c = 0; c < kHead; ++c) value += head[c] * point.features[c];
      for (int c = kHead; c < in.channels; ++c) value += grad_color(pixel, c) * in.features_of(item)[c];
      return Fragment{point.alpha(point.disc.distance2(x, y)), point.disc.depth, value};
    };

    // On the way out, each share holds the transmittance before its fragment.
    Compositor compositor;
    float value = 0.f;
    int count = 0;
    for (int item; count < in.slots && (item = table.item(stamp, k, count)) >= 0; ++count) {
      const Fragment fragment = fragment_of(item);
      upstream.shares.at(stamp, count).of[k].weight = compositor.through;
      value += compositor.add(mode, fragment.alpha, fragment.depth) * fragment.value;
    }
    if (grad.exposure) grad.exposure[pixel] = count == 0;

    const float scale = compositor.scale(mode), mean_depth = compositor.mean_depth();
    const float mean_value = mode == kNorm && compositor.weight >= kLeastSum ? value * scale : 0.f;
    const float by_depth =
        grad.depth && compositor.weight >= kLeastWeight ? grad.depth[pixel] / compositor.weight : 0.f;
    for (int c = 0; c < kHead; ++c) lane(pull.head[c], k) = scale * head[c];
    for (int c = 0; c < in.tail(); ++c) lane(upstream.tail.at(stamp, c), k) = scale * grad_color(pixel, kHead + c);
    lane(pull.depth, k) = by_depth;

    // On the way back, `behind` is the loss's change with the light that reaches the fragments behind. The
    // pixel's alpha is a channel in which the background is -1. This divides by no 1 - alpha, which may be zero.
    float behind = grad.alpha ? -grad.alpha[pixel] : 0.f;
    for (int slot = count - 1; slot >= 0; --slot) {
      const auto [alpha, depth, own] = fragment_of(table.item(stamp, k, slot));
      const float grad_weight = scale * (own - mean_value) + by_depth * (depth - mean_depth);
      Share& share = upstream.shares.at(stamp, slot).of[k];
      const float through = share.weight;
      if (mode == kAlpha) {
        share = {alpha * through, through * (grad_weight - behind)};
        behind += alpha * (grad_weight - behind);
      } else {
        share = {alpha, grad_weight - through * behind};
        behind -= alpha * behind;
      }
    }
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
  RK_HD T read(const Stamp<T>& stamp, IndexOf<T> slots, float Share::* field) const {
    return Lanes<T>::from([&](int k) {
      const int slot = lane(slots, k);
      return slot >= 0 ? shares.at(stamp, slot).of[k].*field : 0.f;
    });
  }

  RK_HD T weight(const Entry& entry, const Stamp<T>& stamp) const {
    return read(stamp, table.find(stamp, entry.item), &Share::weight);
  }
};

// Gathers the sums of surfaces/sums.h, with the gradients of the disc's x, y and depth, and its radius's over r.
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
    const T weight = this->read(stamp, slots, &Share::weight);
    const T grad_alpha = this->read(stamp, slots, &Share::grad_alpha);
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
    stamp.each_pixel(in.canvas, [&](int k, size_t pixel) {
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
      Float3 centre = land_vjp(in.cameras, camera, camera.to_camera(world), {{own.of[kX], own.of[kY]}}, grad_camera);
      centre.z += own.of[kZ];
      position = camera.to_camera_vjp(world, centre, grad_camera);
      own.of[kRadius] *= in.radii[item];
    }
    write_gradients(in, grad, item, drawn, position, own);
  }
};

}  // namespace rk::points

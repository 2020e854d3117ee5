// The passes that draw spheres, for the drivers of unsorted_raster/op.h.
#pragma once

#include "core/channel_passes.h"
#include "spheres/math.h"
#include "unsorted_raster/nearest.h"

namespace rk::spheres {

using namespace unsorted_raster;

template <int C>
struct alignas(16) Ball {
  Sphere sphere;
  float features[C];
};

using Record = Ball<kHead>;

template <class T>
struct alignas(4 * sizeof(T)) Sight {
  Vec3<T> ray;
  T shift;
};

// Weights are over 2^shift.
template <class T>
struct alignas(4 * sizeof(T)) Totals {
  T weight, background;  // of the hits, and of the background
  T front, offset;       // their sum is the hits' mean z along the ray
};

// The backward pass reads each pixel's ray rather than work it out again: at a rim, where the closeness is
// all rounding, it must find the very weights that the sums hold.
template <class T>
struct SavedForBackward {
  Filing filing;
  Record* records;
  Planes<Sight<T>> sights;
  Planes<Totals<T>> totals;
  Planes<T> colors;
  SlotTable<T> table;  // last, so that a backward pass can do without

  SavedForBackward(Arena& arena, const Inputs& in)
      : filing(arena, in.dims),
        records(arena.allocate<Record>(in.dims.primitives())),
        sights(arena, Stamp<T>::count(in.dims), in.for_backward),
        totals(arena, sights.stamps, in.for_backward),
        colors(arena, sights.stamps, in.for_backward * in.channels),
        table(arena, in) {}
};

struct Projection {
  Inputs in;
  Softness softness;
  Record* records;

  RK_HD PixelBox operator()(const Camera<float>& camera, int item) const {
    Record record = {Sphere::of(in, softness, camera, item)};
    const bool drawn = in.read_head(item, record.features) && record.sphere.drawn();
    const PixelBox box = drawn ? record.sphere.box(in, camera) : PixelBox::none();
    records[item] = box.empty() ? Record{} : record;
    return box;
  }
};

template <class T>
RK_HD Vec3<T> rays_of(const Inputs& in, const Stamp<T>& stamp) {
  const Vec2<T> n = normalized_coords(in.cameras.at<float>(stamp.image), stamp.x(), stamp.y());
  const auto real = has_ray(in.cameras.camera_model, n) && stamp.inside(in.dims);
  const Vec3<T> ray = pixel_ray(in.cameras.camera_model, n);
  return {real ? ray.x : T{}, real ? ray.y : T{}, real ? ray.z : broadcast<T>(kNowhere)};
}

// Turns a distance along the ray into the camera's z.
template <class T>
RK_HD T foreshortening(const Softness& softness, const Vec3<T>& ray) {
  return softness.round ? vmin(ray.z, broadcast<T>(1.f)) : broadcast<T>(1.f);
}

template <class T, int C>
struct BlendPass {
  using State = Blend<T, C>;
  using Entry = Ball<C>;

  Inputs in;
  Softness softness;
  ChannelRange channels;
  const Record* records;
  SavedForBackward<T> kept;
  Outputs out;

  RK_HD void start(State& state, const Stamp<T>& stamp) const {
    state = State();
    state.ray = rays_of(in, stamp), state.shift = broadcast<T>(softness.background);
  }

  RK_HD Entry entry(int item) const {
    if constexpr (C == kHead) {
      if (channels.first == 0) return records[item];
    }
    Entry ball = {records[item].sphere};
    const float* features = in.features_of(item) + channels.first;
    for (int k = 0; k < C; ++k) ball.features[k] = k < channels.count ? features[k] : 0.f;
    return ball;
  }

  RK_HD void add(State& state, const Entry& ball, int) const {
    state.add(ball.sphere, softness, ball.features);
  }
  RK_HD void merge(State& state, const State& other) const { state.merge(other); }
  RK_HD bool again(State&, const Stamp<T>&) const { return false; }

  RK_HD void finish(const State& state, const Stamp<T>& stamp) const {
    const T power = softness.background - state.shift;
    const T background = power > kMinPower ? exponential(power) : T{}, total = state.weight + background;
    const auto covered = state.weight >= kMinWeight;
    const T share = 1.f / total;
    for (int k = 0; k < C; ++k) {
      if (k >= channels.count) break;
      const int channel = channels.first + k;
      const T behind = broadcast<T>(in.background(stamp.image, channel));
      const T color = covered ? (state.sums[k] + background * behind) * share : behind;
      stamp.write(in.dims, color, out.color, in.channels, channel);
      if (in.for_backward) kept.colors.at(stamp, channel) = color;
    }
    if (channels.first > 0) return;
    const T alpha = state.weight > background ? 1.f - background * share : state.weight * share;
    const T offset = covered ? state.distance / state.weight : T{};
    stamp.write(in.dims, covered ? alpha : T{}, out.alpha);
    stamp.write(in.dims, covered ? (state.front + offset) * foreshortening(softness, state.ray) : T{},
                out.depth);
    if (in.for_backward) {
      kept.sights.at(stamp) = {state.ray, state.shift};
      kept.totals.at(stamp) = {state.weight, background, state.front, offset};
    }
    if (out.listing.items) {
      stamp.write(in.dims, kLn2 * state.shift, out.listing.details, kDetails, kExponent);
      stamp.write(in.dims, total, out.listing.details, kDetails, kTotal);
    }
  }
};

// Finds each pixel's nearest hits.
template <class T>
struct TrackPass {
  struct State {
    Nearest<T> nearest;
    Vec3<T> ray;
    T hits, furthest_front;
  };
  using Entry = Sphere;

  Inputs in;
  Softness softness;
  const Record* records;
  SlotTable<T> table;
  Listing listing;

  RK_HD void start(State& state, const Stamp<T>& stamp) const {
    state.nearest.start();
    state.ray = rays_of(in, stamp), state.hits = T{}, state.furthest_front = broadcast<T>(kNoItem);
  }

  RK_HD Entry entry(int item) const { return records[item].sphere; }

  RK_HD void add(State& state, const Sphere& s, int item) const {
    const Hit<T> hit(s, softness, state.ray);
    state.hits += hit.met() ? broadcast<T>(state.nearest.first_slot == 0) : T{};
    state.furthest_front =
        hit.met() && s.front > state.furthest_front ? broadcast<T>(s.front) : state.furthest_front;
    state.nearest.offer(hit.met(), s.front + hit.sag, item);
  }

  RK_HD void merge(State& state, const State& other) const {
    if (state.nearest.first_slot == 0) state.hits += other.hits;
    state.furthest_front = vmax(state.furthest_front, other.furthest_front);
    state.nearest.merge(other.nearest);
  }

  RK_HD bool again(State& state, const Stamp<T>& stamp) const {
    state.nearest.end_round(in, stamp, table, listing);
    return state.nearest.next_round(in.slots);
  }

  RK_HD void finish(const State& state, const Stamp<T>& stamp) const {
    if (!listing.items) return;
    state.nearest.pad(in, stamp, listing.items), state.nearest.pad(in, stamp, listing.depths);
    stamp.write(in.dims, state.furthest_front, listing.details, kDetails, kFurthestFront);
    stamp.write(in.dims, state.hits, listing.details, kDetails, kHits);
  }
};

}  // namespace rk::spheres

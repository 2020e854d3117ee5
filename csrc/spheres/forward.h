// The forward passes of the sphere renderer, for the drivers of unsorted_raster/op.h.
#pragma once

#include "core/channel_passes.h"
#include "spheres/math.h"
#include "unsorted_raster/nearest.h"

namespace rk::spheres {

using namespace unsorted_raster;

template <int C>
struct alignas(16) SphereRecord {
  Sphere sphere;
  float features[C];
};

using Record = SphereRecord<kInlineChannels>;

template <class T>
struct alignas(4 * sizeof(T)) PixelRay {
  Vec3<T> ray;
  T max_exponent;
};

// A pixel's final sums. Weights are divided by 2^max_exponent.
template <class T>
struct alignas(4 * sizeof(T)) SoftmaxTotals {
  T weight, background;  // of the hits, and of the background
  T front, offset;       // their sum is the hits' mean z along the ray
};

// The forward pass's state. The backward pass reads each pixel's ray and does not recompute it: at a rim,
// where the closeness is all rounding error, it must find exactly the weights that the sums hold.
template <class T>
struct SavedForBackward {
  GridIndex grid_index;
  Record* records;
  PacketPlanes<PixelRay<T>> pixel_rays;
  PacketPlanes<SoftmaxTotals<T>> totals;
  PacketPlanes<T> colors;
  SlotTable<T> slot_table;  // last, so that a backward pass can do without

  SavedForBackward(Arena& arena, const Inputs& in)
      : grid_index(arena, in.dims),
        records(arena.allocate<Record>(in.dims.primitives())),
        pixel_rays(arena, PixelPacket<T>::count(in.dims), in.for_backward),
        totals(arena, pixel_rays.packets, in.for_backward),
        colors(arena, pixel_rays.packets, in.for_backward * in.channels),
        slot_table(arena, in) {}
};

// Writes a sphere's record, and returns its pixel box.
struct ProjectForward {
  Inputs in;
  BlendParams params;
  Record* records;

  RK_HD PixelBox operator()(const Camera<float>& camera, int primitive) const {
    Record record = {Sphere::from_inputs(in, params, camera, primitive)};
    const bool visible = in.load_inline_features(primitive, record.features) && record.sphere.visible();
    const PixelBox box = visible ? record.sphere.bounding_box(in, camera) : PixelBox::none();
    records[primitive] = box.empty() ? Record{} : record;
    return box;
  }
};

template <class T>
RK_HD Vec3<T> packet_rays(const Inputs& in, const PixelPacket<T>& packet) {
  const Vec2<T> n = normalized_coords(in.cameras.at<float>(packet.image), packet.x(), packet.y());
  const auto valid = has_ray(in.cameras.camera_model, n) && packet.inside(in.dims);
  const Vec3<T> ray = pixel_ray(in.cameras.camera_model, n);
  return {valid ? ray.x : T{}, valid ? ray.y : T{}, valid ? ray.z : broadcast<T>(kNoRay)};
}

// The factor that converts a distance along the ray to the camera's z.
template <class T>
RK_HD T distance_to_depth(const BlendParams& params, const Vec3<T>& ray) {
  return params.central ? vmin(ray.z, broadcast<T>(1.f)) : broadcast<T>(1.f);
}

// Blends up to C channels of all the spheres that each pixel's ray hits.
template <class T, int C>
struct BlendPass {
  using State = OnlineSoftmax<T, C>;
  using Entry = SphereRecord<C>;

  Inputs in;
  BlendParams params;
  ChannelRange channels;
  const Record* records;
  SavedForBackward<T> saved;
  Outputs out;

  RK_HD void init(State& state, const PixelPacket<T>& packet) const {
    state = State();
    state.ray = packet_rays(in, packet), state.max_exponent = broadcast<T>(params.background_exponent);
  }

  RK_HD Entry entry(int primitive) const {
    if constexpr (C == kInlineChannels) {
      if (channels.first == 0) return records[primitive];
    }
    Entry record = {records[primitive].sphere};
    const float* features = in.feature_row(primitive) + channels.first;
    for (int k = 0; k < C; ++k) record.features[k] = k < channels.count ? features[k] : 0.f;
    return record;
  }

  RK_HD void add(State& state, const Entry& record, int) const {
    state.add(record.sphere, params, record.features);
  }
  RK_HD void merge(State& state, const State& other) const { state.merge(other); }
  RK_HD bool end_round(State&, const PixelPacket<T>&) const { return false; }

  RK_HD void finish(const State& state, const PixelPacket<T>& packet) const {
    const T shifted = params.background_exponent - state.max_exponent;
    const T background = shifted > kMinShifted ? clamped_exp2(shifted) : T{},
            total = state.weight + background;
    const auto covered = state.weight >= kMinWeight;
    const T inv_total = 1.f / total;
    for (int k = 0; k < C; ++k) {
      if (k >= channels.count) break;
      const int channel = channels.first + k;
      const T background_color = broadcast<T>(in.background(packet.image, channel));
      const T color =
          covered ? (state.sums[k] + background * background_color) * inv_total : background_color;
      packet.write(in.dims, color, out.color, in.channels, channel);
      if (in.for_backward) saved.colors.at(packet, channel) = color;
    }
    if (channels.first > 0) return;
    const T alpha = state.weight > background ? 1.f - background * inv_total : state.weight * inv_total;
    const T offset = covered ? state.distance / state.weight : T{};
    packet.write(in.dims, covered ? alpha : T{}, out.alpha);
    packet.write(in.dims, covered ? (state.front + offset) * distance_to_depth(params, state.ray) : T{},
                 out.depth);
    if (in.for_backward) {
      saved.pixel_rays.at(packet) = {state.ray, state.max_exponent};
      saved.totals.at(packet) = {state.weight, background, state.front, offset};
    }
    if (out.hit_lists.ids) {
      packet.write(in.dims, kLn2 * state.max_exponent, out.hit_lists.details, kNumDetails, kMaxExponent);
      packet.write(in.dims, total, out.hit_lists.details, kNumDetails, kWeightSum);
    }
  }
};

// Tracks each pixel's nearest hits (Pulsar's n_track).
template <class T>
struct TrackPass {
  struct State {
    NearestHits<T> nearest;
    Vec3<T> ray;
    T num_hits, max_front;
  };
  using Entry = Sphere;

  Inputs in;
  BlendParams params;
  const Record* records;
  SlotTable<T> slot_table;
  HitLists hit_lists;

  RK_HD void init(State& state, const PixelPacket<T>& packet) const {
    state.nearest.init();
    state.ray = packet_rays(in, packet), state.num_hits = T{}, state.max_front = broadcast<T>(kNoHit);
  }

  RK_HD Entry entry(int primitive) const { return records[primitive].sphere; }

  RK_HD void add(State& state, const Sphere& s, int primitive) const {
    const Hit<T> hit(s, params, state.ray);
    state.num_hits += hit.is_hit() ? broadcast<T>(state.nearest.first_slot == 0) : T{};
    state.max_front = hit.is_hit() && s.front > state.max_front ? broadcast<T>(s.front) : state.max_front;
    state.nearest.insert(hit.is_hit(), s.front + hit.sag, primitive);
  }

  RK_HD void merge(State& state, const State& other) const {
    if (state.nearest.first_slot == 0) state.num_hits += other.num_hits;
    state.max_front = vmax(state.max_front, other.max_front);
    state.nearest.merge(other.nearest);
  }

  RK_HD bool end_round(State& state, const PixelPacket<T>& packet) const {
    state.nearest.store_round(in, packet, slot_table, hit_lists);
    return state.nearest.next_round(in.slots);
  }

  RK_HD void finish(const State& state, const PixelPacket<T>& packet) const {
    if (!hit_lists.ids) return;
    state.nearest.pad(in, packet, hit_lists.ids), state.nearest.pad(in, packet, hit_lists.depths);
    packet.write(in.dims, state.max_front, hit_lists.details, kNumDetails, kMaxFront);
    packet.write(in.dims, state.num_hits, hit_lists.details, kNumDetails, kNumHits);
  }
};

}  // namespace rk::spheres

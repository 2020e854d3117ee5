// The forward pass of the point rasteriser, for the drivers of unsorted_raster/op.h.
#pragma once

#include "points/math.h"
#include "unsorted_raster/nearest.h"

namespace rk::points {

template <class T>
struct SavedForBackward {
  GridIndex grid_index;
  Point* records;
  SlotTable<T> slot_table;

  SavedForBackward(Arena& arena, const Inputs& in)
      : grid_index(arena, in.dims),
        records(arena.allocate<Point>(in.dims.primitives())),
        slot_table(arena, in) {}
};

// Rasterises and composites in one pass. Each round of fragments is composited as it is found, so none need
// be written.
template <class T>
struct CompositePass {
  struct Pixel {
    Compositor compositor;
    float inline_sums[kInlineChannels] = {};
  };
  struct State {
    NearestHits<T> nearest;
    T x, y;
    Pixel pixels[PixelPacket<T>::kSize];
  };
  using Entry = Disc;

  Inputs in;
  int mode;
  const Point* records;
  SlotTable<T> slot_table;
  Outputs out;

  RK_HD void init(State& state, const PixelPacket<T>& packet) const {
    state.nearest.init();
    state.x = packet.inside(in.dims) ? packet.x() : broadcast<T>(INFINITY), state.y = packet.y();
    for (Pixel& pixel : state.pixels) pixel = Pixel();
  }

  RK_HD Disc entry(int primitive) const { return records[primitive].disc; }

  RK_HD void add(State& state, const Disc& disc, int primitive) const {
    state.nearest.insert(disc.dist2(state.x, state.y) < disc.radius2, broadcast<T>(disc.depth), primitive);
  }

  RK_HD void merge(State& state, const State& other) const { state.nearest.merge(other.nearest); }

  RK_HD bool end_round(State& state, const PixelPacket<T>& packet) const {
    state.nearest.store_round(in, packet, slot_table, out.hit_lists);
    packet.for_each_pixel(in.dims, [&](int k, size_t pixel) { composite(state, k, pixel); });
    return state.nearest.next_round(in.slots);
  }

  RK_HD void finish(const State& state, const PixelPacket<T>& packet) const {
    packet.for_each_pixel(in.dims, [&](int k, size_t index) {
      const Pixel& pixel = state.pixels[k];
      const float scale = pixel.compositor.scale(mode);
      float* color = out.color + index * in.channels;
      const auto write = [&](int channel, float sum) {
        color[channel] = pixel.compositor.covered() ? sum * scale : in.background(packet.image, channel);
      };
      for (int c = 0; c < kInlineChannels; ++c) {
        if (c < in.channels) write(c, pixel.inline_sums[c]);
      }
      for (int c = kInlineChannels; c < in.channels; ++c) write(c, color[c]);
      out.alpha[index] = 1.f - pixel.compositor.transmittance,
      out.depth[index] = pixel.compositor.mean_depth();
    });
    if (!out.hit_lists.ids) return;
    state.nearest.pad(in, packet, out.hit_lists.ids), state.nearest.pad(in, packet, out.hit_lists.depths);
    state.nearest.pad(in, packet, out.hit_lists.details);
  }

 private:
  // Composites one pixel's round of fragments. The extra channels are accumulated in the output image.
  RK_HD void composite(State& state, int k, size_t index) const {
    const NearestHits<T>& nearest = state.nearest;
    Pixel& pixel = state.pixels[k];
    float weights[kSlotsPerRound] = {};
    for (int j = 0; j < kSlotsPerRound; ++j) {
      const int primitive = lane(nearest.slots.ids[j], k);
      float dist2 = kNoHit;
      if (primitive >= 0) {
        const Point point = records[primitive];
        dist2 = point.disc.dist2(lane(state.x, k), lane(state.y, k));
        weights[j] = pixel.compositor.add(mode, point.alpha(dist2), point.disc.depth);
        for (int c = 0; c < kInlineChannels; ++c) pixel.inline_sums[c] += weights[j] * point.features[c];
      }
      if (out.hit_lists.ids && nearest.first_slot + j < in.slots) {
        out.hit_lists.details[index * in.slots + nearest.first_slot + j] = dist2;
      }
    }
    float* color = out.color + index * in.channels;
    for (int c = kInlineChannels; c < in.channels; ++c) {
      float sum = nearest.first_slot ? color[c] : 0.f;
      for (int j = 0; j < kSlotsPerRound; ++j) {
        const int primitive = lane(nearest.slots.ids[j], k);
        if (primitive >= 0) sum += weights[j] * in.feature_row(primitive)[c];
      }
      color[c] = sum;
    }
  }
};

}  // namespace rk::points

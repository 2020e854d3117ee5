// The pass that draws points, for the drivers of unsorted_raster/op.h.
#pragma once

#include "points/math.h"
#include "unsorted_raster/nearest.h"

namespace rk::points {

template <class T>
struct SavedForBackward {
  Filing filing;
  Point* records;
  SlotTable<T> table;

  SavedForBackward(Arena& arena, const Inputs& in)
      : filing(arena, in.dims), records(arena.allocate<Point>(in.dims.primitives())), table(arena, in) {}
};

// Composites each round of fragments as it is found, so none need be written.
template <class T>
struct CompositePass {
  struct Pixel {
    Compositor compositor;
    float head[kHead] = {};
  };
  struct State {
    Nearest<T> nearest;
    T x, y;
    Pixel pixels[Stamp<T>::kSize];
  };
  using Entry = Disc;

  Inputs in;
  int mode;
  const Point* records;
  SlotTable<T> table;
  Outputs out;

  RK_HD void start(State& state, const Stamp<T>& stamp) const {
    state.nearest.start();
    state.x = stamp.inside(in.dims) ? stamp.x() : broadcast<T>(INFINITY), state.y = stamp.y();
    for (Pixel& pixel : state.pixels) pixel = Pixel();
  }

  RK_HD Disc entry(int item) const { return records[item].disc; }

  RK_HD void add(State& state, const Disc& disc, int item) const {
    state.nearest.offer(disc.distance2(state.x, state.y) < disc.limit, broadcast<T>(disc.depth), item);
  }

  RK_HD void merge(State& state, const State& other) const { state.nearest.merge(other.nearest); }

  RK_HD bool again(State& state, const Stamp<T>& stamp) const {
    state.nearest.end_round(in, stamp, table, out.listing);
    stamp.each_pixel(in.dims, [&](int k, size_t pixel) { composite(state, k, pixel); });
    return state.nearest.next_round(in.slots);
  }

  RK_HD void finish(const State& state, const Stamp<T>& stamp) const {
    stamp.each_pixel(in.dims, [&](int k, size_t index) {
      const Pixel& pixel = state.pixels[k];
      const float scale = pixel.compositor.scale(mode);
      float* color = out.color + index * in.channels;
      const auto write = [&](int channel, float sum) {
        color[channel] = pixel.compositor.covered() ? sum * scale : in.background(stamp.image, channel);
      };
      for (int c = 0; c < kHead; ++c) {
        if (c < in.channels) write(c, pixel.head[c]);
      }
      for (int c = kHead; c < in.channels; ++c) write(c, color[c]);
      out.alpha[index] = 1.f - pixel.compositor.through, out.depth[index] = pixel.compositor.mean_depth();
    });
    if (!out.listing.items) return;
    state.nearest.pad(in, stamp, out.listing.items), state.nearest.pad(in, stamp, out.listing.depths);
    state.nearest.pad(in, stamp, out.listing.details);
  }

 private:
  // The sums of the channels past the head wait in the image.
  RK_HD void composite(State& state, int k, size_t index) const {
    const Nearest<T>& nearest = state.nearest;
    Pixel& pixel = state.pixels[k];
    float weights[kRound] = {};
    for (int j = 0; j < kRound; ++j) {
      const int item = lane(nearest.slots.items[j], k);
      float distance2 = kNoItem;
      if (item >= 0) {
        const Point point = records[item];
        distance2 = point.disc.distance2(lane(state.x, k), lane(state.y, k));
        weights[j] = pixel.compositor.add(mode, point.alpha(distance2), point.disc.depth);
        for (int c = 0; c < kHead; ++c) pixel.head[c] += weights[j] * point.features[c];
      }
      if (out.listing.items && nearest.first_slot + j < in.slots) {
        out.listing.details[index * in.slots + nearest.first_slot + j] = distance2;
      }
    }
    float* color = out.color + index * in.channels;
    for (int c = kHead; c < in.channels; ++c) {
      float sum = nearest.first_slot ? color[c] : 0.f;
      for (int j = 0; j < kRound; ++j) {
        const int item = lane(nearest.slots.items[j], k);
        if (item >= 0) sum += weights[j] * in.features_of(item)[c];
      }
      color[c] = sum;
    }
  }
};

}  // namespace rk::points

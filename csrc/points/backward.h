// The backward passes of the point rasteriser, for the drivers of unsorted_raster/op.h.
//
// First each pixel writes, for each of its fragments, the weight and the gradient of the alpha. Then each
// point finds its own fragment in each pixel that it covers, and sums those.
#pragma once

#include "points/forward.h"
#include "unsorted_raster/grad_sums.h"

namespace rk::points {

// A pixel's gradients. Times a fragment's weight, they give those of its features and its depth.
template <class T>
struct alignas(4 * sizeof(T)) PixelGrad {
  T grad_inline[kInlineChannels], depth;
};

struct alignas(8) FragmentGrad {
  float weight, grad_alpha;
};

template <class T>
struct PacketFragmentGrads {
  FragmentGrad values[PixelPacket<T>::kSize];
};

template <class T>
struct BackwardScratch {
  PacketPlanes<PixelGrad<T>> pixel_grads;
  PacketPlanes<T> grad_extra;
  PacketPlanes<PacketFragmentGrads<T>> fragment_grads;  // a plane for each slot
  GradSums* sums;

  BackwardScratch(Arena& arena, const Inputs& in)
      : pixel_grads(arena, PixelPacket<T>::count(in.dims), 1),
        grad_extra(arena, pixel_grads.packets, in.extra_channels()),
        fragment_grads(arena, pixel_grads.packets, in.slots),
        sums(arena.allocate<GradSums>(in.dims.primitives())) {}
};

// The compositor's backward pass for one pixel. Writes its PixelGrad and its fragments' FragmentGrads.
template <class T>
class CompositeBackward {
 public:
  RK_HD CompositeBackward(const Inputs& in, const Gradients& grad, const PixelPacket<T>& packet, int lane,
                          size_t pixel)
      : in_(in), grad_(grad), packet_(packet), lane_(lane), pixel_(pixel) {
    for (int c = 0; c < kInlineChannels; ++c) grad_inline_[c] = grad_color(c);
  }

  RK_HD void run(int mode, const SavedForBackward<T>& saved, const BackwardScratch<T>& scratch,
                 PixelGrad<T>& pixel_grad) const {
    const auto fragment_grad = [&](int slot) -> FragmentGrad& {
      return scratch.fragment_grads.at(packet_, slot).values[lane_];
    };

    // Front to back. The first FragmentGrad of each full round stores the transmittance before that round.
    Compositor compositor;
    Round round;
    float value = 0.f, transmittance;
    int first = 0;
    for (;; first += kSlotsPerRound) {
      round = read(saved, first), transmittance = compositor.transmittance;
      for (int j = 0; j < kSlotsPerRound; ++j) {
        if (j < round.count)
          value += compositor.add(mode, round.alphas[j], round.depths[j]) * round.values[j];
      }
      if (round.count < kSlotsPerRound || first + kSlotsPerRound >= in_.slots) break;
      fragment_grad(first).weight = transmittance;
    }

    const float scale = compositor.scale(mode), mean_offset = compositor.mean_offset();
    const float mean_value = mode == kNorm && compositor.weight >= kMinAlphaSum ? value * scale : 0.f;
    const float scaled_grad_depth =
        grad_.depth && compositor.has_depth() ? grad_.depth[pixel_] / compositor.weight : 0.f;
    for (int c = 0; c < kInlineChannels; ++c)
      lane(pixel_grad.grad_inline[c], lane_) = scale * grad_inline_[c];
    for (int c = 0; c < in_.extra_channels(); ++c)
      lane(scratch.grad_extra.at(packet_, c), lane_) = scale * grad_color(kInlineChannels + c);
    lane(pixel_grad.depth, lane_) = scaled_grad_depth;
    if (grad_.transmittance) grad_.transmittance[pixel_] = !compositor.covered();

    // Back to front. `grad_transmittance` is the gradient of the transmittance behind the fragment. The
    // pixel's alpha is a channel in which the background is -1. Nothing is divided by 1 - alpha, which may be
    // zero.
    float grad_transmittance = grad_.alpha ? -grad_.alpha[pixel_] : 0.f;
    for (;;
         first -= kSlotsPerRound, round = read(saved, first), transmittance = fragment_grad(first).weight) {
      float transmittances[kSlotsPerRound];
      for (int j = 0; j < kSlotsPerRound; ++j)
        transmittances[j] = transmittance, transmittance *= 1.f - round.alphas[j];
      for (int j = kSlotsPerRound - 1; j >= 0; --j) {
        if (j >= round.count) continue;
        const float alpha = round.alphas[j], offset = round.depths[j] - compositor.front;
        const float grad_weight =
            scale * (round.values[j] - mean_value) + scaled_grad_depth * (offset - mean_offset);
        const float difference = (mode == kAlpha ? grad_weight : 0.f) - grad_transmittance;
        fragment_grad(first + j) =
            mode == kAlpha ? FragmentGrad{alpha * transmittances[j], transmittances[j] * difference}
                           : FragmentGrad{alpha, transmittances[j] * difference + grad_weight};
        grad_transmittance += alpha * difference;
      }
      if (first == 0) break;
    }
  }

 private:
  struct Round {
    float alphas[kSlotsPerRound], depths[kSlotsPerRound];
    float values[kSlotsPerRound];  // the features, dotted with the colour's gradient
    int count;
  };

  RK_HD float grad_color(int channel) const {
    return grad_.color && channel < in_.channels ? grad_.color[pixel_ * in_.channels + channel] : 0.f;
  }

  RK_HD Round read(const SavedForBackward<T>& saved, int first_slot) const {
    const Slots<T> slots = saved.slot_table.round(packet_, first_slot);
    Round round = {};
    for (int j = 0; j < kSlotsPerRound; ++j) {
      const int primitive = lane(slots.ids[j], lane_);
      if (primitive < 0) continue;
      const Point point = saved.records[primitive];
      round.alphas[j] = point.alpha(point.disc.dist2(lane(packet_.x(), lane_), lane(packet_.y(), lane_)));
      round.depths[j] = point.disc.depth, ++round.count;
      for (int c = 0; c < kInlineChannels; ++c) round.values[j] += grad_inline_[c] * point.features[c];
    }
    for (int c = kInlineChannels; c < in_.channels; ++c) {
      for (int j = 0; j < kSlotsPerRound; ++j) {
        if (j < round.count) round.values[j] += grad_color(c) * in_.feature_row(lane(slots.ids[j], lane_))[c];
      }
    }
    return round;
  }

  const Inputs& in_;
  const Gradients& grad_;
  PixelPacket<T> packet_;
  int lane_;
  size_t pixel_;
  float grad_inline_[kInlineChannels];
};

// Runs CompositeBackward on each pixel of a packet.
template <class T>
struct BackwardSetup {
  Inputs in;
  int mode;
  SavedForBackward<T> saved;
  BackwardScratch<T> scratch;
  Gradients grad;

  RK_HD void operator()(const PixelPacket<T>& packet) const {
#ifndef __CUDACC__
    for (const VInt& ids : saved.slot_table.round(packet, 0).ids) {
      for (int k = 0; k < kLanes; ++k) __builtin_prefetch(saved.records + vmax(ids[k], 0));
    }
#endif
    PixelGrad<T> pixel_grad = PixelGrad<T>();
    packet.for_each_pixel(in.dims, [&](int k, size_t pixel) {
      CompositeBackward<T>(in, grad, packet, k, pixel).run(mode, saved, scratch, pixel_grad);
    });
    scratch.pixel_grads.at(packet) = pixel_grad;
  }
};

// Looks up a point's fragments as the forward pass listed them.
template <class T>
struct RecomputeForward {
  struct Entry {
    Point point;
    int primitive;
  };

  const Point* records;
  SlotTable<T> slot_table;
  PacketPlanes<PacketFragmentGrads<T>> fragment_grads;

  RK_HD Entry entry(int primitive) const { return {records[primitive], primitive}; }

  // Reads the FragmentGrad in each pixel's slot. Gives zeros where the slot is kNoHit.
  RK_HD void read(const PixelPacket<T>& packet, IndexOf<T> slots, T& weight, T& grad_alpha) const {
    FragmentGrad grads[PixelPacket<T>::kSize];
    for (int k = 0; k < PixelPacket<T>::kSize; ++k) {
      grads[k] = lane(slots, k) >= 0 ? fragment_grads.at(packet, lane(slots, k)).values[k] : FragmentGrad{};
    }
    weight = LaneTraits<T>::generate([&](int k) { return grads[k].weight; });
    grad_alpha = LaneTraits<T>::generate([&](int k) { return grads[k].grad_alpha; });
  }

  RK_HD T weight(const Entry& entry, const PixelPacket<T>& packet) const {
    T weight, grad_alpha;
    read(packet, slot_table.find(packet, entry.primitive), weight, grad_alpha);
    return weight;
  }
};

// Gathers the sums of unsorted_raster/grad_sums.h: the gradients of the disc's x, y and depth, and that of
// its radius divided by the radius.
template <class T>
struct FragmentGather : RecomputeForward<T> {
  using typename RecomputeForward<T>::Entry;

  Inputs in;
  PacketPlanes<PixelGrad<T>> pixel_grads;
  const float *grad_depths, *grad_dists2;
  GradSums* totals;

  RK_HD void add(const Entry& entry, const PixelPacket<T>& packet, T* sums) const {
    const IndexOf<T> slots = this->slot_table.find(packet, entry.primitive);
    const auto found = slots >= 0;
    if (!any(found)) return;
    const Disc& disc = entry.point.disc;
    T weight, grad_alpha;
    this->read(packet, slots, weight, grad_alpha);
    const PixelGrad<T> pixel_grad = pixel_grads.at(packet);
    const auto weighted = [&](T value) { return found ? weight * value : T{}; };

    const float inv_radius2 = 1.f / disc.radius2;
    const T relative_dist2 = found ? disc.dist2(packet.x(), packet.y()) * inv_radius2 : T{};
    const T scaled_grad_alpha = grad_alpha * (entry.point.opacity * inv_radius2);
    const T grad_dist2 = load_slot_values(grad_dists2, packet, slots) - scaled_grad_alpha;
    sums[kX] += 2.f * grad_dist2 * (disc.x - packet.x());
    sums[kY] += 2.f * grad_dist2 * (disc.y - packet.y());
    sums[kZ] += weighted(pixel_grad.depth) + load_slot_values(grad_depths, packet, slots);
    sums[kRadius] += 2.f * scaled_grad_alpha * relative_dist2,
        sums[kOpacity] += grad_alpha * (1.f - relative_dist2);
    for (int c = 0; c < kInlineChannels; ++c) sums[kFeatures + c] += weighted(pixel_grad.grad_inline[c]);
  }

  RK_HD void store(int primitive, int k, float total) const { totals[primitive].values[k] = total; }

 private:
  RK_HD T load_slot_values(const float* list, const PixelPacket<T>& packet, IndexOf<T> slots) const {
    T values = T{};
    if (!list) return values;
    packet.for_each_pixel(in.dims, [&](int k, size_t pixel) {
      if (lane(slots, k) >= 0) lane(values, k) = list[pixel * in.slots + lane(slots, k)];
    });
    return values;
  }
};

// Converts a point's sums to the gradients of its inputs and of the camera.
struct ProjectBackward {
  Inputs in;
  const Point* records;
  const GradSums* sums;
  Gradients grad;

  RK_HD void operator()(const Camera<float>& camera, int primitive, Camera<float>& grad_camera) const {
    const bool visible = records[primitive].visible();
    GradSums grad_sums = visible ? sums[primitive] : GradSums{};
    Float3 grad_position = {};
    if (visible) {
      const Float3 world = in.position(primitive);
      Float3 grad_center = project_point_vjp(in.cameras, camera, camera.to_camera(world),
                                             {{grad_sums.values[kX], grad_sums.values[kY]}}, grad_camera);
      grad_center.z += grad_sums.values[kZ];
      grad_position = camera.to_camera_vjp(world, grad_center, grad_camera);
      grad_sums.values[kRadius] *= in.radii[primitive];
    }
    write_gradients(in, grad, primitive, visible, grad_position, grad_sums);
  }
};

}  // namespace rk::points

// The backward passes of the sphere renderer, for the drivers of unsorted_raster/op.h.
//
// With I a pixel's colour, D its weights' sum, W that of the hits alone and Z their mean z, a hit's weight
// has the gradient (grad_color · (features - I) + grad_alpha (1 - alpha)) / D + grad_Z (z - Z) / W. All that
// does not depend on the hit is computed once for each pixel, which leaves the hits independent of each
// other.
#pragma once

#include "spheres/forward.h"
#include "unsorted_raster/grad_sums.h"

namespace rk::spheres {

template <class T>
struct alignas(4 * sizeof(T)) PixelColorGrad {
  T grad_inline[kInlineChannels];  // grad_color / D
  T base;                          // (grad_alpha (1 - alpha) - grad_color · I) / D
};

template <class T>
struct alignas(4 * sizeof(T)) PixelDepthGrad {
  T grad_depth;  // grad_depth / W
  T front, offset;
};

// The sums for the gradient of the intrinsics. With g the gradient of a pixel's normalised coordinates n,
// they are the sums of g and of g n. The last counts the pixels that track the sphere.
enum IntrinsicsSumIndex { kPrincipalX, kPrincipalY, kFocalX, kFocalY, kPixelCount };

template <class T>
struct BackwardScratch {
  PacketPlanes<PixelColorGrad<T>> colors;
  PacketPlanes<PixelDepthGrad<T>> depths;
  PacketPlanes<T> grad_extra;
  GradSums *sums, *intrinsics_sums;

  BackwardScratch(Arena& arena, const Inputs& in)
      : colors(arena, PixelPacket<T>::count(in.dims), 1),
        depths(arena, colors.packets, 1),
        grad_extra(arena, colors.packets, in.extra_channels()),
        sums(arena.allocate<GradSums>(in.dims.primitives())),
        intrinsics_sums(arena.allocate<GradSums>(in.dims.primitives())) {}
};

// Computes each pixel's terms of the gradient.
template <class T>
struct BackwardSetup {
  Inputs in;
  SavedForBackward<T> saved;
  BackwardScratch<T> scratch;
  Gradients grad;

  RK_HD void operator()(const PixelPacket<T>& packet) const {
    const SoftmaxTotals<T> totals = saved.totals.at(packet);
    const T inv_total = 1.f / (totals.weight + totals.background),
            transmittance = totals.background * inv_total;
    PixelColorGrad<T> colors = PixelColorGrad<T>();
    colors.base = packet.read(in.dims, grad.alpha) * transmittance * inv_total;
    const auto load_grad_color = [&](int channel) {
      const T scaled = packet.read(in.dims, grad.color, in.channels, channel) * inv_total;
      if (channel < in.channels) colors.base -= scaled * saved.colors.at(packet, channel);
      return scaled;
    };
    for (int k = 0; k < kInlineChannels; ++k) colors.grad_inline[k] = load_grad_color(k);
    for (int k = 0; k < in.extra_channels(); ++k)
      scratch.grad_extra.at(packet, k) = load_grad_color(kInlineChannels + k);
    scratch.colors.at(packet) = colors;
    if (grad.depth) {
      const T grad_depth = packet.read(in.dims, grad.depth);
      scratch.depths.at(packet) = {totals.weight >= kMinWeight ? grad_depth / totals.weight : T{},
                                   totals.front, totals.offset};
    }
    if (grad.transmittance) packet.write(in.dims, transmittance, grad.transmittance);
  }
};

// A sum that snaps to zero within its terms' rounding error. It holds a hit's value minus its pixel's. Where
// one hit is the whole pixel that is zero but for rounding, which 1 / γ would turn into a gradient of any
// size.
template <class T>
struct SnappedSum {
  T sum, magnitude;

  template <class Value>
  RK_HD void add(T factor, Value value) {
    sum += factor * value, magnitude += vabs(factor) * vabs(value);
  }

  RK_HD T value() const {
    constexpr float kRounding = 1e-6f;
    return vabs(sum) <= kRounding * magnitude ? T{} : sum;
  }
};

// Recomputes a sphere's hits as the forward pass found them.
template <class T>
struct RecomputeForward {
  struct Entry {
    Record record;
    int primitive;
  };

  BlendParams params;
  const Record* records;
  PacketPlanes<PixelRay<T>> pixel_rays;
  SlotTable<T> slot_table;
  bool tracked;

  RK_HD Entry entry(int primitive) const { return {records[primitive], primitive}; }

  // The weight divided by o k where the sphere gets a gradient, and zero elsewhere.
  RK_HD T masked_exp_weight(const Entry& entry, const PixelPacket<T>& packet, const Hit<T>& hit,
                            T max_exponent, bool may_track) const {
    const T shifted = hit.shifted_exponent(entry.record.sphere, params, max_exponent);
    const T value =
        hit.is_hit() && shifted > kMinShifted && shifted < kMaxShifted ? clamped_exp2(shifted) : T{};
    return may_track && tracked ? (slot_table.find(packet, entry.primitive) >= 0 ? value : T{}) : value;
  }

  RK_HD T weight(const Entry& entry, const PixelPacket<T>& packet) const {
    const PixelRay<T> saved_ray = pixel_rays.at(packet);
    const Hit<T> hit(entry.record.sphere, params, saved_ray.ray);
    return entry.record.sphere.opacity * hit.closeness *
           masked_exp_weight(entry, packet, hit, saved_ray.max_exponent, true);
  }
};

// What a HitGather sums:
//   kGeneral     the sums of unsorted_raster/grad_sums.h, with the centre's gradient in camera space
//   kCommon      the same, specialised for a loss on three channels of colour and alpha, with no hits tracked
//   kIntrinsics  the sums of IntrinsicsSumIndex
enum GatherMode { kGeneral, kCommon, kIntrinsics };

template <class T, GatherMode Mode>
struct HitGather : RecomputeForward<T> {
  using Entry = typename RecomputeForward<T>::Entry;

  Inputs in;
  BackwardScratch<T> scratch;
  bool with_depth;

  RK_HD void add(const Entry& entry, const PixelPacket<T>& packet, T* sums) const {
    const Sphere& s = entry.record.sphere;
    const BlendParams& params = this->params;
    const PixelRay<T> saved_ray = this->pixel_rays.at(packet);
    const PixelColorGrad<T> colors = scratch.colors.at(packet);
    const Hit<T> hit(s, params, saved_ray.ray);
    const T exp_weight = this->masked_exp_weight(entry, packet, hit, saved_ray.max_exponent, Mode != kCommon);
    const T weight = s.opacity * hit.closeness * exp_weight;
    // A sphere gets nothing from a pixel that it misses, not even the NaN of a loss that divides by alpha.
    const auto masked = [&](T value) { return exp_weight > 0.f ? value : T{}; };

    SnappedSum<T> grad_weight = {colors.base, T{}};
    T grad_z = T{}, grad_ray_z = T{};
    for (int k = 0; k < kInlineChannels; ++k)
      grad_weight.add(colors.grad_inline[k], entry.record.features[k]);
    for (int k = 0; Mode != kCommon && k < in.extra_channels(); ++k)
      grad_weight.add(scratch.grad_extra.at(packet, k), in.feature_row(entry.primitive)[kInlineChannels + k]);
    if (Mode != kCommon && with_depth) {
      const PixelDepthGrad<T> depth = scratch.depths.at(packet);
      const T grad_depth = masked(depth.grad_depth),
              scaled = grad_depth * distance_to_depth(params, saved_ray.ray);
      grad_weight.add(scaled, (s.front - depth.front) + hit.sag), grad_weight.sum -= scaled * depth.offset;
      grad_z = scaled * weight,
      grad_ray_z = params.central * grad_depth * weight * (depth.front + depth.offset);
    }
    const HitGradient<T> grad(s, params, hit, exp_weight, masked(grad_weight.value()), grad_z);

    if constexpr (Mode == kIntrinsics) {
      // Rotating the ray is the same as rotating the sphere the other way.
      Vec3<T> grad_ray = hit.delta * (-s.inv_angular_radius * s.radius * grad.along_delta);
      grad_ray.z += grad_ray_z;
      const Vec2<T> n = normalized_coords(in.cameras.at<float>(packet.image), packet.x(), packet.y());
      const Vec2<T> g = pixel_ray_vjp(in.cameras.camera_model, n, saved_ray.ray, grad_ray);
      sums[kPrincipalX] += masked(g.x), sums[kFocalX] += masked(g.x * n.x);
      sums[kPrincipalY] += masked(g.y), sums[kFocalY] += masked(g.y * n.y);
      if (this->tracked)
        sums[kPixelCount] += this->slot_table.find(packet, entry.primitive) >= 0 ? broadcast<T>(1.f) : T{};
    } else {
      const Float3 axis = params.central ? s.axis : Float3{0.f, 0.f, 1.f};
      const Vec3<T> grad_center = hit.delta * grad.along_delta + broadcast<T>(axis) * grad.along_axis;
      sums[kX] += grad_center.x, sums[kY] += grad_center.y, sums[kZ] += grad_center.z;
      sums[kRadius] += grad.radius, sums[kOpacity] += grad.opacity;
      for (int k = 0; k < kInlineChannels; ++k) sums[kFeatures + k] += masked(weight * colors.grad_inline[k]);
    }
  }

  RK_HD void store(int primitive, int k, float total) const {
    (Mode == kIntrinsics ? scratch.intrinsics_sums : scratch.sums)[primitive].values[k] = total;
  }
};

// Converts a sphere's sums to the gradients of its inputs and of the camera.
struct ProjectBackward {
  Inputs in;
  const Record* records;
  const GradSums *sums, *intrinsics_sums;
  Gradients grad;

  RK_HD void operator()(const Camera<float>& camera, int primitive, Camera<float>& grad_camera) const {
    const bool visible = records[primitive].sphere.visible();
    GradSums grad_sums = visible ? sums[primitive] : GradSums{};
    Float3 grad_position = {};
    if (visible) {
      grad_position = camera.to_camera_vjp(in.position(primitive),
                                           {grad_sums.values[kX], grad_sums.values[kY], grad_sums.values[kZ]},
                                           grad_camera);
      camera.scale_vjp(grad_sums.values[kRadius] * in.radii[primitive], grad_camera);
      grad_sums.values[kRadius] *= camera.scale();
    }
    write_gradients(in, grad, primitive, visible, grad_position, grad_sums);
    if (grad.pixel_counts)
      grad.pixel_counts[primitive] = visible ? intrinsics_sums[primitive].values[kPixelCount] : 0.f;
    if (grad.cameras && visible) {
      const float* intrinsics = intrinsics_sums[primitive].values;
      grad_camera.principal.x -= intrinsics[kPrincipalX] / camera.focal.x;
      grad_camera.principal.y -= intrinsics[kPrincipalY] / camera.focal.y;
      grad_camera.focal.x -= intrinsics[kFocalX] / camera.focal.x;
      grad_camera.focal.y -= intrinsics[kFocalY] / camera.focal.y;
    }
  }
};

}  // namespace rk::spheres

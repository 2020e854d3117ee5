// The passes that differentiate spheres, for the drivers of unsorted_raster/op.h.
//
// With I a pixel's colour, D its weights' sum, W that of the hits alone and Z their mean z, a hit's weight
// has the gradient (grad_color · (features - I) + grad_alpha (1 - alpha)) / D + grad_Z (z - Z) / W. All that
// does not depend on the hit is worked out once for each pixel, which leaves the hits independent of each
// other.
#pragma once

#include "spheres/forward.h"
#include "unsorted_raster/grad_sums.h"

namespace rk::spheres {

template <class T>
struct alignas(4 * sizeof(T)) ColorPull {
  T head[kHead];  // grad_color / D
  T base;
};

template <class T>
struct alignas(4 * sizeof(T)) DepthPull {
  T pull;  // grad_depth / W
  T front, offset;
};

// What the camera's gradient needs beyond the centres'. With g the gradient of the normalised place n, these
// are the sums of g and of g n.
enum LensSum { kPrincipalX, kPrincipalY, kFocalX, kFocalY, kReached };

template <class T>
struct Upstream {
  Planes<ColorPull<T>> colors;
  Planes<DepthPull<T>> depths;
  Planes<T> tail;
  Sums *sums, *lens_sums;

  Upstream(Arena& arena, const Inputs& in)
      : colors(arena, Stamp<T>::count(in.dims), 1),
        depths(arena, colors.stamps, 1),
        tail(arena, colors.stamps, in.tail()),
        sums(arena.allocate<Sums>(in.dims.primitives())),
        lens_sums(arena.allocate<Sums>(in.dims.primitives())) {}
};

template <class T>
struct Preparation {
  Inputs in;
  SavedForBackward<T> kept;
  Upstream<T> upstream;
  Gradients grad;

  RK_HD void operator()(const Stamp<T>& stamp) const {
    const Totals<T> totals = kept.totals.at(stamp);
    const T share = 1.f / (totals.weight + totals.background), exposure = totals.background * share;
    ColorPull<T> colors = ColorPull<T>();
    colors.base = stamp.read(in.dims, grad.alpha) * exposure * share;
    const auto pull = [&](int channel) {
      const T scaled = stamp.read(in.dims, grad.color, in.channels, channel) * share;
      if (channel < in.channels) colors.base -= scaled * kept.colors.at(stamp, channel);
      return scaled;
    };
    for (int k = 0; k < kHead; ++k) colors.head[k] = pull(k);
    for (int k = 0; k < in.tail(); ++k) upstream.tail.at(stamp, k) = pull(kHead + k);
    upstream.colors.at(stamp) = colors;
    if (grad.depth) {
      const T grad_depth = stamp.read(in.dims, grad.depth);
      upstream.depths.at(stamp) = {totals.weight >= kMinWeight ? grad_depth / totals.weight : T{},
                                   totals.front, totals.offset};
    }
    if (grad.exposure) stamp.write(in.dims, exposure, grad.exposure);
  }
};

// A hit's value less its pixel's. Where one hit is the whole pixel that is zero, but for rounding, which
// 1 / γ would turn into a gradient of any size. So a difference within its terms' rounding counts as none.
template <class T>
struct Difference {
  T sum, size;

  template <class Value>
  RK_HD void add(T factor, Value value) {
    sum += factor * value, size += vabs(factor) * vabs(value);
  }

  RK_HD T value() const {
    constexpr float kRounding = 1e-6f;
    return vabs(sum) <= kRounding * size ? T{} : sum;
  }
};

// A sphere's hits as the forward pass found them.
template <class T>
struct Replay {
  struct Entry {
    Record ball;
    int item;
  };

  Softness softness;
  const Record* records;
  Planes<Sight<T>> sights;
  SlotTable<T> table;
  bool tracked;

  RK_HD Entry entry(int item) const { return {records[item], item}; }

  // The weight over o k where the sphere is to get a gradient, and zero elsewhere.
  RK_HD T exponential_of(const Entry& entry, const Stamp<T>& stamp, const Hit<T>& hit, T shift,
                         bool may_track) const {
    const T power = hit.power(entry.ball.sphere, softness, shift);
    const T value = hit.met() && power > kMinPower && power < kMaxPower ? exponential(power) : T{};
    return may_track && tracked ? (table.find(stamp, entry.item) >= 0 ? value : T{}) : value;
  }

  RK_HD T weight(const Entry& entry, const Stamp<T>& stamp) const {
    const Sight<T> sight = sights.at(stamp);
    const Hit<T> hit(entry.ball.sphere, softness, sight.ray);
    return entry.ball.sphere.opacity * hit.closeness * exponential_of(entry, stamp, hit, sight.shift, true);
  }
};

// The sums of unsorted_raster/grad_sums.h, with the centre's gradient in the camera's axes; the same for the
// common case of a loss on three channels of colour and alpha, with no hits tracked; or the LensSums.
enum Gathering { kGeneral, kCommon, kLens };

template <class T, Gathering What>
struct HitGather : Replay<T> {
  using Entry = typename Replay<T>::Entry;

  Inputs in;
  Upstream<T> upstream;
  bool with_depth;

  RK_HD void add(const Entry& entry, const Stamp<T>& stamp, T* sums) const {
    const Sphere& s = entry.ball.sphere;
    const Softness& softness = this->softness;
    const Sight<T> sight = this->sights.at(stamp);
    const ColorPull<T> colors = upstream.colors.at(stamp);
    const Hit<T> hit(s, softness, sight.ray);
    const T exponential = this->exponential_of(entry, stamp, hit, sight.shift, What != kCommon);
    const T weight = s.opacity * hit.closeness * exponential;
    // A pixel passes nothing to a sphere that misses it, not even the NaN of a loss that divides by its
    // alpha.
    const auto passed = [&](T value) { return exponential > 0.f ? value : T{}; };

    Difference<T> grad_weight = {colors.base, T{}};
    T grad_z = T{}, grad_ray_z = T{};
    for (int k = 0; k < kHead; ++k) grad_weight.add(colors.head[k], entry.ball.features[k]);
    for (int k = 0; What != kCommon && k < in.tail(); ++k)
      grad_weight.add(upstream.tail.at(stamp, k), in.features_of(entry.item)[kHead + k]);
    if (What != kCommon && with_depth) {
      const DepthPull<T> depth = upstream.depths.at(stamp);
      const T pull = passed(depth.pull), scaled = pull * foreshortening(softness, sight.ray);
      grad_weight.add(scaled, (s.front - depth.front) + hit.sag), grad_weight.sum -= scaled * depth.offset;
      grad_z = scaled * weight, grad_ray_z = softness.round * pull * weight * (depth.front + depth.offset);
    }
    const HitGradient<T> grad(s, softness, hit, exponential, passed(grad_weight.value()), grad_z);

    if constexpr (What == kLens) {
      // Turning the ray is turning the sphere the other way.
      Vec3<T> grad_ray = hit.delta * (-s.narrowness * s.radius * grad.sideways);
      grad_ray.z += grad_ray_z;
      const Vec2<T> n = normalized_coords(in.cameras.at<float>(stamp.image), stamp.x(), stamp.y());
      const Vec2<T> g = pixel_ray_vjp(in.cameras.camera_model, n, sight.ray, grad_ray);
      sums[kPrincipalX] += passed(g.x), sums[kFocalX] += passed(g.x * n.x);
      sums[kPrincipalY] += passed(g.y), sums[kFocalY] += passed(g.y * n.y);
      if (this->tracked) sums[kReached] += this->table.find(stamp, entry.item) >= 0 ? broadcast<T>(1.f) : T{};
    } else {
      const Float3 forwards = softness.round ? s.axis : Float3{0.f, 0.f, 1.f};
      const Vec3<T> center = hit.delta * grad.sideways + broadcast<T>(forwards) * grad.forwards;
      sums[kX] += center.x, sums[kY] += center.y, sums[kZ] += center.z;
      sums[kRadius] += grad.radius, sums[kOpacity] += grad.opacity;
      for (int k = 0; k < kHead; ++k) sums[kFeatures + k] += passed(weight * colors.head[k]);
    }
  }

  RK_HD void store(int item, int k, float total) const {
    (What == kLens ? upstream.lens_sums : upstream.sums)[item].of[k] = total;
  }
};

struct Unprojection {
  Inputs in;
  const Record* records;
  const Sums *sums, *lens_sums;
  Gradients grad;

  RK_HD void operator()(const Camera<float>& camera, int item, Camera<float>& grad_camera) const {
    const bool drawn = records[item].sphere.drawn();
    Sums own = drawn ? sums[item] : Sums{};
    Float3 position = {};
    if (drawn) {
      position = camera.to_camera_vjp(in.position(item), {own.of[kX], own.of[kY], own.of[kZ]}, grad_camera);
      camera.scale_vjp(own.of[kRadius] * in.radii[item], grad_camera);
      own.of[kRadius] *= camera.scale();
    }
    write_gradients(in, grad, item, drawn, position, own);
    if (grad.reached) grad.reached[item] = drawn ? lens_sums[item].of[kReached] : 0.f;
    if (grad.cameras && drawn) {
      const float* intrinsics = lens_sums[item].of;
      grad_camera.principal.x -= intrinsics[kPrincipalX] / camera.focal.x;
      grad_camera.principal.y -= intrinsics[kPrincipalY] / camera.focal.y;
      grad_camera.focal.x -= intrinsics[kFocalX] / camera.focal.x;
      grad_camera.focal.y -= intrinsics[kFocalY] / camera.focal.y;
    }
  }
};

}  // namespace rk::spheres

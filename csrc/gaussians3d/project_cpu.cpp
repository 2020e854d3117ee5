// Eight Gaussians are projected at a time, one in each lane. Those that are seen are then shaded one by one.
#include <algorithm>

#include "core/threads.h"
#include "gaussians3d/project_math.h"

namespace rk::gaussians3d {
namespace {

constexpr int kGrain = 2048;

int parts_of(const ProjectInputs& in) { return ceil_div(in.count, kGrain); }

// Up to eight rows in a run. Lanes past its end repeat the last row.
struct Octet {
  size_t first;
  int size;

  Floats read(const float* array, int columns, int column) const {
    const float* from = array + first * columns + column;
    if (size == kLanes) return by_lane([&](int lane) { return from[lane * columns]; });
    return by_lane([&](int lane) { return from[lesser(lane, size - 1) * columns]; });
  }

  template <template <class> class Shape>
  Gaussian<Floats, Shape> gaussians(const ProjectInputs& in) const {
    Gaussian<Floats, Shape> gaussian;
    gaussian.each(in.arrays, [&](Floats& value, const float* array, int columns, int column) {
      value = read(array, columns, column);
    });
    return gaussian;
  }
};

Shading shade(const ProjectInputs& in, const Vec3<Floats>& sight, const Octet& rows, int lane) {
  const size_t row = rows.first + lane;
  return {in.bands,
          in.arrays.harmonics + row * in.bands.row_size,
          in.base(row),
          {sight.x[lane], sight.y[lane], sight.z[lane]}};
}

template <template <class> class Shape>
void project_octet(const ProjectInputs& in, const Camera<Floats>& camera, const Octet& rows,
                   size_t first_item, const Projected& out) {
  const auto gaussian = rows.gaussians<Shape>(in);
  Projection<Floats, Shape> projection(in, camera, gaussian);
  Ints visible = projection.visible();
  if (in.shaded) {
    const Vec3<Floats> sight = camera.sight_line(gaussian.mean);
    std::fill_n(out.colors + 3 * first_item, 3 * rows.size, 0.f);
    for_each_bit(lane_bits(visible, rows.size), [&](int lane) {
      const Shading shading = shade(in, sight, rows, lane);
      shading.finite() ? write3(out.colors + 3 * (first_item + lane), shading.color())
                       : void(visible[lane] = 0);
    });
  }
  Floats columns[kSplatSize];
  projection.splat.each([&](Floats value, int column) { columns[column] = keep(visible, value); });
  const Floats radii_x = keep(visible, projection.radii.x), radii_y = keep(visible, projection.radii.y);
  for (int lane = 0; lane < rows.size; ++lane) {
    Splat& splat = out.splats[first_item + lane];
    splat.each([&](float& value, int column) { value = columns[column][lane]; });
    if (out.radii) write_extras(out, first_item + lane, splat, radii_x[lane], radii_y[lane]);
  }
}

// Adds to the gradients of a Gaussian's colours, and returns that of its line of sight.
Float3 unshade(const ProjectInputs& in, const Shading& shading, size_t row, const Float3& grad_color,
               const GaussianArrays<float>& grad) {
  float grad_row[3 * kMostHarmonics];
  const Float3 grad_base = shading.base_vjp(grad_color), grad_sight = shading.vjp(grad_base, grad_row);
  if (grad.bases) write3(grad.bases + 3 * row, read3(grad.bases + 3 * row) + grad_base);
  if (grad.harmonics) {
    for (int k = 0; k < in.bands.used(); ++k) grad.harmonics[row * in.bands.row_size + k] += grad_row[k];
  }
  return grad_sight;
}

template <template <class> class Shape>
void unproject_octet(const ProjectInputs& in, const Camera<Floats>& camera, const Octet& rows,
                     size_t first_item, const ProjectGradients& grad, Floats* camera_sums) {
  Splat grad_splats[kLanes];
  Ints reached = {};
  for (int lane = 0; lane < rows.size; ++lane) {
    grad_splats[lane] = grad.splat(first_item + lane);
    reached[lane] = -is_reached(grad_splats[lane], grad.color(first_item + lane));
  }
  if (!lane_bits(reached)) return;
  const auto gaussian = rows.gaussians<Shape>(in);
  const Projection<Floats, Shape> projection(in, camera, gaussian);
  reached &= projection.visible();

  Vec3<Floats> grad_sight = {};
  if (in.shaded) {
    const Vec3<Floats> sight = camera.sight_line(gaussian.mean);
    for_each_bit(lane_bits(reached), [&](int lane) {
      const Shading shading = shade(in, sight, rows, lane);
      if (!shading.finite()) return void(reached[lane] = 0);
      const Float3 one = unshade(in, shading, rows.first + lane, grad.color(first_item + lane), grad.arrays);
      grad_sight.x[lane] = one.x, grad_sight.y[lane] = one.y, grad_sight.z[lane] = one.z;
    });
  }

  SplatOf<Floats> grad_splat;
  grad_splat.each([&](Floats& value, int column) {
    value = Octet{0, rows.size}.read(reinterpret_cast<const float*>(grad_splats), kSplatSize, column);
  });
  Camera<Floats> grad_camera;
  projection.vjp(grad_splat, grad_sight, grad_camera)
      .each(grad.arrays, [&](Floats value, float* array, int columns, int column) {
        if (!array) return;
        const Floats kept = keep(reached, value);
        for (int lane = 0; lane < rows.size; ++lane)
          array[(rows.first + lane) * columns + column] += kept[lane];
      });
  if (grad.cameras)
    grad_camera.each([&](Floats value, int place) { camera_sums[place] += keep(reached, value); });
}

// Calls body(owner, part, begin, end) for the parts of each picture's or scene's Gaussians.
template <class Body>
void for_each_part(const Device& device, const ProjectInputs& in, int owners, const Body& body) {
  const int parts = parts_of(in);
  parallel_for(device.threads, owners * parts, [&](int task) {
    const int part = task % parts;
    body(task / parts, part, part * kGrain, lesser((part + 1) * kGrain, in.count));
  });
}

template <template <class> class Shape>
void project_all(const Device& device, const ProjectInputs& in, const Projected& out) {
  for_each_part(device, in, in.pictures(), [&](int picture, int, int begin, int end) {
    const Camera<Floats> camera = in.cameras.at<Floats>(picture);
    for (int first = begin; first < end; first += kLanes) {
      const Octet rows = {size_t(picture / in.views) * in.count + first, lesser(kLanes, end - first)};
      project_octet<Shape>(in, camera, rows, size_t(picture) * in.count + first, out);
    }
  });
}

template <template <class> class Shape>
void unproject_all(const Device& device, const ProjectInputs& in, const ProjectGradients& grad) {
  for_each_part(device, in, in.scenes, [&](int scene, int part, int begin, int end) {
    const size_t scene_start = size_t(scene) * in.count;
    const auto clear = [&](float* array, size_t columns) {
      if (array) std::fill_n(array + (scene_start + begin) * columns, (end - begin) * columns, 0.f);
    };
    clear(grad.arrays.means, 3), clear(grad.arrays.quats, 4);
    clear(grad.arrays.scales, in.arrays.quats ? 3 : 6);
    clear(grad.arrays.opacities, 1), clear(grad.arrays.bases, 3);
    clear(grad.arrays.harmonics, in.bands.row_size);

    for (int picture = scene * in.views; picture < (scene + 1) * in.views; ++picture) {
      const Camera<Floats> camera = in.cameras.at<Floats>(picture);
      Floats camera_sums[Camera<Floats>::kSize] = {};
      for (int first = begin; first < end; first += kLanes) {
        const Octet rows = {scene_start + first, lesser(kLanes, end - first)};
        unproject_octet<Shape>(in, camera, rows, size_t(picture) * in.count + first, grad, camera_sums);
      }
      if (!grad.cameras) continue;
      float* to = grad.cameras + (size_t(picture) * parts_of(in) + part) * Camera<Floats>::kSize;
      for (const Floats& sums : camera_sums) *to++ = total(sums);
    }
  });
}

}  // namespace

template <>
int Projector<Cpu>::camera_parts(const ProjectInputs& in) const {
  return parts_of(in);
}

template <>
void Projector<Cpu>::forward(const ProjectInputs& in, const Projected& out) const {
  (in.arrays.quats ? project_all<Axes> : project_all<Covariance>)(device, in, out);
}

template <>
void Projector<Cpu>::backward(const ProjectInputs& in, const ProjectGradients& grad) const {
  (in.arrays.quats ? unproject_all<Axes> : unproject_all<Covariance>)(device, in, grad);
}

}  // namespace rk::gaussians3d

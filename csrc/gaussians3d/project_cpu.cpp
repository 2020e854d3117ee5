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

  VFloat read(const float* array, int columns, int column) const {
    const float* from = array + first * columns + column;
    if (size == kLanes) return generate_vfloat([&](int lane) { return from[lane * columns]; });
    return generate_vfloat([&](int lane) { return from[vmin(lane, size - 1) * columns]; });
  }

  template <template <class> class Shape>
  Gaussian<VFloat, Shape> gaussians(const ProjectInputs& in) const {
    Gaussian<VFloat, Shape> gaussian;
    gaussian.for_each(in.arrays, [&](VFloat& value, const float* array, int columns, int column) {
      value = read(array, columns, column);
    });
    return gaussian;
  }
};

Shading shade(const ProjectInputs& in, const Vec3<VFloat>& sight, const Octet& rows, int lane) {
  const size_t row = rows.first + lane;
  return {in.bands,
          in.arrays.harmonics + row * in.bands.row_size,
          in.base(row),
          {sight.x[lane], sight.y[lane], sight.z[lane]}};
}

template <template <class> class Shape>
void project_octet(const ProjectInputs& in, const Camera<VFloat>& camera, const Octet& rows,
                   size_t first_item, const Projected& out) {
  const auto gaussian = rows.gaussians<Shape>(in);
  Projection<VFloat, Shape> projection(in, camera, gaussian);
  VInt visible = projection.visible();
  if (in.shaded) {
    const Vec3<VFloat> sight = camera.view_dir(gaussian.mean);
    std::fill_n(out.colors + 3 * first_item, 3 * rows.size, 0.f);
    for_each_bit(movemask(visible, rows.size), [&](int lane) {
      const Shading shading = shade(in, sight, rows, lane);
      shading.finite() ? store3(out.colors + 3 * (first_item + lane), shading.color())
                       : void(visible[lane] = 0);
    });
  }
  VFloat columns[kSplatSize];
  projection.splat.for_each([&](VFloat value, int column) { columns[column] = zero_unless(visible, value); });
  const VFloat radii_x = zero_unless(visible, projection.radii.x),
               radii_y = zero_unless(visible, projection.radii.y);
  for (int lane = 0; lane < rows.size; ++lane) {
    Splat& splat = out.splats[first_item + lane];
    splat.for_each([&](float& value, int column) { value = columns[column][lane]; });
    if (out.radii) write_extras(out, first_item + lane, splat, radii_x[lane], radii_y[lane]);
  }
}

// Adds to the gradients of a Gaussian's colours, and returns that of its line of sight.
Float3 unshade(const ProjectInputs& in, const Shading& shading, size_t row, const Float3& grad_color,
               const GaussianArrays<float>& grad) {
  float grad_row[3 * kMaxHarmonics];
  const Float3 grad_base = shading.base_vjp(grad_color), grad_sight = shading.vjp(grad_base, grad_row);
  if (grad.bases) store3(grad.bases + 3 * row, load3(grad.bases + 3 * row) + grad_base);
  if (grad.harmonics) {
    for (int k = 0; k < in.bands.used(); ++k) grad.harmonics[row * in.bands.row_size + k] += grad_row[k];
  }
  return grad_sight;
}

template <template <class> class Shape>
void unproject_octet(const ProjectInputs& in, const Camera<VFloat>& camera, const Octet& rows,
                     size_t first_item, const ProjectGradients& grad, VFloat* camera_sums) {
  Splat grad_splats[kLanes];
  VInt reached = {};
  for (int lane = 0; lane < rows.size; ++lane) {
    grad_splats[lane] = grad.splat(first_item + lane);
    reached[lane] = -is_reached(grad_splats[lane], grad.color(first_item + lane));
  }
  if (!movemask(reached)) return;
  const auto gaussian = rows.gaussians<Shape>(in);
  const Projection<VFloat, Shape> projection(in, camera, gaussian);
  reached &= projection.visible();

  Vec3<VFloat> grad_sight = {};
  if (in.shaded) {
    const Vec3<VFloat> sight = camera.view_dir(gaussian.mean);
    for_each_bit(movemask(reached), [&](int lane) {
      const Shading shading = shade(in, sight, rows, lane);
      if (!shading.finite()) return void(reached[lane] = 0);
      const Float3 one = unshade(in, shading, rows.first + lane, grad.color(first_item + lane), grad.arrays);
      grad_sight.x[lane] = one.x, grad_sight.y[lane] = one.y, grad_sight.z[lane] = one.z;
    });
  }

  SplatOf<VFloat> grad_splat;
  grad_splat.for_each([&](VFloat& value, int column) {
    value = Octet{0, rows.size}.read(reinterpret_cast<const float*>(grad_splats), kSplatSize, column);
  });
  Camera<VFloat> grad_camera;
  projection.vjp(grad_splat, grad_sight, grad_camera)
      .for_each(grad.arrays, [&](VFloat value, float* array, int columns, int column) {
        if (!array) return;
        const VFloat kept = zero_unless(reached, value);
        for (int lane = 0; lane < rows.size; ++lane)
          array[(rows.first + lane) * columns + column] += kept[lane];
      });
  if (grad.cameras)
    grad_camera.for_each([&](VFloat value, int place) { camera_sums[place] += zero_unless(reached, value); });
}

// Calls body(owner, part, begin, end) for the parts of each image's or scene's Gaussians.
template <class Body>
void for_each_part(const Device& device, const ProjectInputs& in, int owners, const Body& body) {
  const int parts = parts_of(in);
  parallel_for(device.threads, owners * parts, [&](int task) {
    const int part = task % parts;
    body(task / parts, part, part * kGrain, vmin((part + 1) * kGrain, in.count));
  });
}

template <template <class> class Shape>
void project_all(const Device& device, const ProjectInputs& in, const Projected& out) {
  for_each_part(device, in, in.images(), [&](int image, int, int begin, int end) {
    const Camera<VFloat> camera = in.cameras.at<VFloat>(image);
    for (int first = begin; first < end; first += kLanes) {
      const Octet rows = {size_t(image / in.views) * in.count + first, vmin(kLanes, end - first)};
      project_octet<Shape>(in, camera, rows, size_t(image) * in.count + first, out);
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

    for (int image = scene * in.views; image < (scene + 1) * in.views; ++image) {
      const Camera<VFloat> camera = in.cameras.at<VFloat>(image);
      VFloat camera_sums[Camera<VFloat>::kSize] = {};
      for (int first = begin; first < end; first += kLanes) {
        const Octet rows = {scene_start + first, vmin(kLanes, end - first)};
        unproject_octet<Shape>(in, camera, rows, size_t(image) * in.count + first, grad, camera_sums);
      }
      if (!grad.cameras) continue;
      float* to = grad.cameras + (size_t(image) * parts_of(in) + part) * Camera<VFloat>::kSize;
      for (const VFloat& sums : camera_sums) *to++ = reduce_add(sums);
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

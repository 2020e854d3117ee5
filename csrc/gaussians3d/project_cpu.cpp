// Projection and SH on the CPU, forward and backward (gsplat: fully_fused_projection, spherical_harmonics).
//
// Eight Gaussians are projected at a time, one in each SIMD lane. SH is then evaluated for the visible ones,
// one by one.
#include <algorithm>

#include "core/threads.h"
#include "gaussians3d/project_math.h"

namespace rk::gaussians3d {
namespace {

constexpr int kChunkSize = 2048;

int num_chunks(const ProjectInputs& in) { return ceil_div(in.count, kChunkSize); }

// Up to eight consecutive rows, one for each lane. Lanes past the end repeat the last row.
struct Lanes8 {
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

// Room for a row of 16-bit SH, as floats.
using ShRow = float[3 * kMaxShCoeffs];

ShColor eval_sh(const ProjectInputs& in, const Vec3<VFloat>& view_dir, const Lanes8& rows, int lane,
                ShRow& converted) {
  const size_t row = rows.first + lane;
  const float* coeffs = with_storage(in.sh_type, in.arrays.sh, [&]<class T>(const T* sh) -> const float* {
    sh += row * in.sh_layout.row_size;
    if constexpr (std::is_same_v<T, float>) return sh;
    for (int k = 0; k < in.sh_layout.used(); ++k) converted[k] = sh[k];
    return converted;
  });
  return {in.sh_layout, coeffs, in.base_color(row), {view_dir.x[lane], view_dir.y[lane], view_dir.z[lane]}};
}

template <template <class> class Shape>
void project_fwd_lanes(const ProjectInputs& in, const Camera<VFloat>& camera, const Lanes8& rows,
                       size_t first_primitive, const ProjectOutputs& out) {
  const auto gaussian = rows.gaussians<Shape>(in);
  Projection<VFloat, Shape> projection(in, camera, gaussian);
  VInt visible = projection.visible();
  if (in.has_sh) {
    const Vec3<VFloat> view_dir = camera.view_dir(gaussian.mean);
    std::fill_n(out.colors + 3 * first_primitive, 3 * rows.size, 0.f);
    for_each_bit(movemask(visible, rows.size), [&](int lane) {
      ShRow converted;
      const ShColor sh_color = eval_sh(in, view_dir, rows, lane, converted);
      sh_color.finite() ? store3(out.colors + 3 * (first_primitive + lane), in.exposed(sh_color.color()))
                        : void(visible[lane] = 0);
    });
  }
  VFloat columns[kSplatSize];
  projection.splat.for_each([&](VFloat value, int column) { columns[column] = zero_unless(visible, value); });
  const VFloat radii_x = zero_unless(visible, projection.radii.x),
               radii_y = zero_unless(visible, projection.radii.y);
  for (int lane = 0; lane < rows.size; ++lane) {
    Splat& splat = out.splats[first_primitive + lane];
    splat.for_each([&](float& value, int column) { value = columns[column][lane]; });
    if (out.radii) write_extras(out, first_primitive + lane, splat, radii_x[lane], radii_y[lane]);
  }
}

// Applies a sparse Adam step to one row of SH. The last vector overlaps the one before it, with a gradient of
// zero there, which changes nothing.
void apply_adam(const ShLayout& sh_layout, const adam::GroupStep& step, size_t row, const float* grad_row) {
  for (int column = 0; column < sh_layout.used(); column += kLanes) {
    const int first = vmin(column, sh_layout.used() - kLanes);
    const size_t at = row * sh_layout.row_size + first;
    VFloat param = load(step.params + at), m1 = load(step.exp_avg + at), m2 = load(step.exp_avg_sq + at);
    step.update_plain(zero_unless(kLaneIndex >= float(column - first), load(grad_row + first)), param, m1,
                      m2);
    store(step.params + at, param), store(step.exp_avg + at, m1), store(step.exp_avg_sq + at, m2);
  }
}

// Adds to the gradients of a Gaussian's base colour and SH, and returns that of its view direction.
Float3 sh_bwd(const ProjectInputs& in, const ShColor& sh_color, size_t row, const Float3& grad_color,
              const ProjectGradients& gradients) {
  const GaussianArrays<float>& grad = gradients.arrays;
  ShRow grad_row;
  const Float3 grad_base_color = sh_color.base_color_vjp(in.exposed_vjp(grad_color)),
               grad_view_dir = sh_color.vjp(grad_base_color, grad_row);
  if (grad.base_colors)
    store3(grad.base_colors + 3 * row, load3(grad.base_colors + 3 * row) + grad_base_color);
  if (gradients.sh_step.params) {
    if (*gradients.sh_step.skip == 0.f) apply_adam(in.sh_layout, gradients.sh_step, row, grad_row);
  } else if (grad.sh) {
    for (int k = 0; k < in.sh_layout.used(); ++k) grad.sh[row * in.sh_layout.row_size + k] += grad_row[k];
  }
  return grad_view_dir;
}

template <template <class> class Shape>
void project_bwd_lanes(const ProjectInputs& in, const Camera<VFloat>& camera, const Lanes8& rows,
                       size_t first_primitive, const ProjectGradients& grad, VFloat* camera_sums) {
  Splat grad_splats[kLanes];
  VInt has_grad = {};
  for (int lane = 0; lane < rows.size; ++lane) {
    grad_splats[lane] = grad.splat(first_primitive + lane);
    has_grad[lane] = -has_gradient(grad_splats[lane], grad.color(first_primitive + lane));
  }
  if (!movemask(has_grad)) return;
  const auto gaussian = rows.gaussians<Shape>(in);
  const Projection<VFloat, Shape> projection(in, camera, gaussian);
  has_grad &= projection.visible();

  Vec3<VFloat> grad_view_dir = {};
  if (in.has_sh) {
    const Vec3<VFloat> view_dir = camera.view_dir(gaussian.mean);
    for_each_bit(movemask(has_grad), [&](int lane) {
      ShRow converted;
      const ShColor sh_color = eval_sh(in, view_dir, rows, lane, converted);
      if (!sh_color.finite()) return void(has_grad[lane] = 0);
      const Float3 grad_dir =
          sh_bwd(in, sh_color, rows.first + lane, grad.color(first_primitive + lane), grad);
      grad_view_dir.x[lane] = grad_dir.x, grad_view_dir.y[lane] = grad_dir.y;
      grad_view_dir.z[lane] = grad_dir.z;
    });
  }

  SplatOf<VFloat> grad_splat;
  grad_splat.for_each([&](VFloat& value, int column) {
    value = Lanes8{0, rows.size}.read(reinterpret_cast<const float*>(grad_splats), kSplatSize, column);
  });
  Camera<VFloat> grad_camera;
  projection.vjp(grad_splat, grad_view_dir, grad_camera)
      .for_each(grad.arrays, [&](VFloat value, float* array, int columns, int column) {
        if (!array) return;
        const VFloat masked = zero_unless(has_grad, value);
        for (int lane = 0; lane < rows.size; ++lane)
          array[(rows.first + lane) * columns + column] += masked[lane];
      });
  if (grad.cameras)
    grad_camera.for_each(
        [&](VFloat value, int column) { camera_sums[column] += zero_unless(has_grad, value); });
}

// Calls body(batch_index, chunk, begin, end) for the chunks of each image's or scene's Gaussians.
template <class Body>
void for_each_chunk(const Device& device, const ProjectInputs& in, int batch_size, const Body& body) {
  const int chunks = num_chunks(in);
  parallel_for(device.threads, batch_size * chunks, [&](int task) {
    const int chunk = task % chunks;
    body(task / chunks, chunk, chunk * kChunkSize, vmin((chunk + 1) * kChunkSize, in.count));
  });
}

template <template <class> class Shape>
void project_fwd(const Device& device, const ProjectInputs& in, const ProjectOutputs& out) {
  for_each_chunk(device, in, in.images(), [&](int image, int, int begin, int end) {
    const Camera<VFloat> camera = in.cameras.at<VFloat>(image);
    for (int first = begin; first < end; first += kLanes) {
      const Lanes8 rows = {size_t(image / in.views) * in.count + first, vmin(kLanes, end - first)};
      project_fwd_lanes<Shape>(in, camera, rows, size_t(image) * in.count + first, out);
    }
  });
}

template <template <class> class Shape>
void project_bwd(const Device& device, const ProjectInputs& in, const ProjectGradients& grad) {
  for_each_chunk(device, in, in.scenes, [&](int scene, int chunk, int begin, int end) {
    const size_t scene_start = size_t(scene) * in.count;
    const auto clear = [&](float* array, size_t columns) {
      if (array) std::fill_n(array + (scene_start + begin) * columns, (end - begin) * columns, 0.f);
    };
    clear(grad.arrays.means, 3), clear(grad.arrays.quats, 4);
    clear(grad.arrays.scales, in.arrays.quats ? 3 : 6);
    clear(grad.arrays.opacities, 1), clear(grad.arrays.base_colors, 3);
    if (!grad.sh_step.params) clear(grad.arrays.sh, in.sh_layout.row_size);

    for (int image = scene * in.views; image < (scene + 1) * in.views; ++image) {
      const Camera<VFloat> camera = in.cameras.at<VFloat>(image);
      VFloat camera_sums[Camera<VFloat>::kSize] = {};
      for (int first = begin; first < end; first += kLanes) {
        const Lanes8 rows = {scene_start + first, vmin(kLanes, end - first)};
        project_bwd_lanes<Shape>(in, camera, rows, size_t(image) * in.count + first, grad, camera_sums);
      }
      if (!grad.cameras) continue;
      float* to = grad.cameras + (size_t(image) * num_chunks(in) + chunk) * Camera<VFloat>::kSize;
      for (const VFloat& sums : camera_sums) *to++ = reduce_add(sums);
    }
  });
}

}  // namespace

template <>
int Projector<Cpu>::num_camera_partials(const ProjectInputs& in) const {
  return num_chunks(in);
}

template <>
void Projector<Cpu>::forward(const ProjectInputs& in, const ProjectOutputs& out) const {
  (in.arrays.quats ? project_fwd<QuatScale> : project_fwd<Cov3D>)(device, in, out);
}

template <>
void Projector<Cpu>::backward(const ProjectInputs& in, const ProjectGradients& grad) const {
  (in.arrays.quats ? project_bwd<QuatScale> : project_bwd<Cov3D>)(device, in, grad);
}

}  // namespace rk::gaussians3d

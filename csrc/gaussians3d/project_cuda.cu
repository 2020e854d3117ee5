// A thread projects a Gaussian. Its warp moves the rows of harmonics through shared memory, so that they are
// read and written whole whatever their size, and are read only for the Gaussians that need them.
#include <cuda_pipeline.h>

#include "adam/float4.cuh"
#include "core/launch.cuh"
#include "gaussians3d/project_math.h"

namespace rk::gaussians3d {
namespace {

constexpr int kProjectThreads = 128;

// One for each warp. The odd length of a row keeps the lanes on different banks.
class Rows {
 public:
  __device__ float* mine() { return rows_[lane_id()]; }

  // `from` is the first lane's row.
  __device__ void read(const Bands& bands, const float* from, bool wanted) {
    const int lane = lane_id();
    __syncwarp();  // the last rows have been used
    for (unsigned left = warp_ballot(wanted); left; left &= left - 1) {
      const int row = first_lane(left);
      const float* source = from + size_t(row) * bands.row_size + lane;
      if (lane < bands.used()) __pipeline_memcpy_async(&rows_[row][lane], source, sizeof(float));
      if (lane + kWarpSize < bands.used())
        __pipeline_memcpy_async(&rows_[row][lane + kWarpSize], source + kWarpSize, sizeof(float));
    }
    __pipeline_commit();
  }

  __device__ void await() {
    __pipeline_wait_prior(0);
    __syncwarp();
  }

  // Writes `count` whole rows, with zeros where nothing is `filled` or used.
  __device__ void write(const Bands& bands, float* to, int count, bool filled) {
    const unsigned full = warp_ballot(filled);
    __syncwarp();
    for (int column = lane_id(); column < bands.row_size; column += kWarpSize) {
      const unsigned rows = column < bands.used() ? full : 0;
#pragma unroll 8
      for (int row = 0; row < count; ++row) {
        to[size_t(row) * bands.row_size + column] = rows >> row & 1 ? rows_[row][column] : 0.f;
      }
    }
    __syncwarp();
  }

  __device__ void add(const Bands& bands, float* to, bool filled) {
    const unsigned full = warp_ballot(filled);
    __syncwarp();
    for (int column = lane_id(); column < bands.used(); column += kWarpSize) {
      for (unsigned left = full; left; left &= left - 1) {
        const int row = first_lane(left);
        atomicAdd(to + size_t(row) * bands.row_size + column, rows_[row][column]);  // alone, but with no wait
      }
    }
    __syncwarp();
  }

  // Takes Adam's step on `count` rows, from the float `first` on, with the gradient that `write` would write.
  __device__ void descend(const Bands& bands, const adam::FieldStep& step, size_t first, int count,
                          bool filled) {
    constexpr int kInFlight = 4, kQuad = adam::kRatePeriod, kStride = kWarpSize * kQuad;
    const unsigned full = warp_ballot(filled);
    const int floats = count * bands.row_size;
    __syncwarp();
    for (int begin = lane_id() * kQuad; begin < floats; begin += kInFlight * kStride) {
      adam::cuda::Quads states[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (const int at = begin + k * kStride; at < floats) states[k].read(step, first + at);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (const int at = begin + k * kStride; at < floats)
          states[k].move(step, step.field, first + at, quad_at(bands, at, full));
      }
    }
  }

 private:
  __device__ adam::cuda::Float4 quad_at(const Bands& bands, int at, unsigned full) const {
    int row = int((at + .5f) / bands.row_size), column = at - row * bands.row_size;  // exact for so few
    adam::cuda::Float4 quad;
#pragma unroll
    for (float& value : quad.of) {
      value = full >> row & 1 && column < bands.used() ? rows_[row][column] : 0.f;
      if (++column == bands.row_size) column = 0, ++row;
    }
    return quad;
  }

  float rows_[kWarpSize][3 * kMaxHarmonics + 1];
};

// A warp's 32 Gaussians of one image or scene. Lanes past the end repeat the last Gaussian.
struct Assignment {
  int owner, part, first, index;
  bool real;

  __device__ explicit Assignment(int count) {
    const unsigned warp = blockIdx.x * (kProjectThreads / kWarpSize) + threadIdx.x / kWarpSize,
                   parts = ceil_div(count, kWarpSize);
    owner = warp / parts, part = warp - owner * parts, first = part * kWarpSize;
    real = first + lane_id() < count, index = real ? first + lane_id() : count - 1;
  }
};

template <template <class> class Shape>
__device__ Gaussian<float, Shape> read_gaussian(const ProjectInputs& in, size_t row) {
  Gaussian<float, Shape> gaussian;
  gaussian.for_each(in.arrays, [&](float& value, const float* array, int columns, int column) {
    value = __ldg(array + row * columns + column);
  });
  return gaussian;
}

template <template <class> class Shape>
__global__ void __launch_bounds__(kProjectThreads) project_gaussians(const ProjectInputs in, Projected out) {
  __shared__ Rows of_warp[kProjectThreads / kWarpSize];
  Rows& rows = of_warp[threadIdx.x / kWarpSize];
  const Assignment mine(in.count);
  if (mine.owner >= in.images()) return;
  const size_t scene_start = size_t(mine.owner / in.views) * in.count, row = scene_start + mine.index;
  const Camera<float> camera = in.cameras.at<float>(mine.owner);
  const auto gaussian = read_gaussian<Shape>(in, row);
  const Projection<float, Shape> projection(in, camera, gaussian);
  bool visible = mine.real && projection.visible();
  Float3 color = {};
  if (in.shaded) {
    rows.read(in.bands, in.arrays.harmonics + (scene_start + mine.first) * in.bands.row_size, visible);
    const Float3 base = in.base(row);
    rows.await();
    if (visible) {
      const Shading shading(in.bands, rows.mine(), base, camera.view_dir(gaussian.mean));
      if ((visible = shading.finite())) color = shading.color();
    }
  }
  if (!mine.real) return;
  const size_t item = size_t(mine.owner) * in.count + mine.index;
  const Splat splat = out.splats[item] = visible ? projection.splat : Splat{};
  if (in.shaded) store3(out.colors + 3 * item, color);
  if (out.radii)
    write_extras(out, item, splat, visible ? projection.radii.x : 0.f, visible ? projection.radii.y : 0.f);
}

// What the backward pass does besides the Gaussians' gradients.
enum class Extra { kNothing, kCameras, kHarmonicsStep };

// A thread takes its Gaussian through each of the scene's cameras, so its sums have a fixed order.
template <template <class> class Shape, Extra kExtra>
__global__ void __launch_bounds__(kProjectThreads, 4)
    unproject_gradients(const ProjectInputs in, ProjectGradients grad) {
  __shared__ Rows of_warp[kProjectThreads / kWarpSize];
  Rows& rows = of_warp[threadIdx.x / kWarpSize];
  const Assignment mine(in.count);
  if (mine.owner >= in.scenes) return;
  const size_t row = size_t(mine.owner) * in.count + mine.index;
  const size_t first_harmonic = (size_t(mine.owner) * in.count + mine.first) * in.bands.row_size;
  const int rows_here = vmin(kWarpSize, in.count - mine.first),
            views = kExtra == Extra::kHarmonicsStep ? 1 : in.views;
  const auto gaussian = read_gaussian<Shape>(in, row);

  for (int view = 0; view < views; ++view) {
    const int image = mine.owner * in.views + view;
    const size_t item = size_t(image) * in.count + mine.index;
    const Splat grad_splat = grad.splat(item);
    const Float3 grad_color = grad.color(item);
    bool reached = mine.real && is_reached(grad_splat, grad_color);
    if (in.shaded) rows.read(in.bands, in.arrays.harmonics + first_harmonic, reached);
    const Camera<float> camera = in.cameras.at<float>(image);
    const Projection<float, Shape> projection(in, camera, gaussian);
    reached = reached && projection.visible();

    Float3 grad_base = {}, grad_sight = {};
    if (in.shaded) {
      const Float3 base = in.base(row);
      rows.await();
      if (reached) {
        const Shading shading(in.bands, rows.mine(), base, camera.view_dir(gaussian.mean));
        if ((reached = shading.finite())) grad_base = shading.base_vjp(grad_color);
        grad_sight = shading.vjp(grad_base, rows.mine());
      }
      if (float* to = grad.arrays.harmonics; to && kExtra != Extra::kHarmonicsStep) {
        view ? rows.add(in.bands, to + first_harmonic, reached)
             : rows.write(in.bands, to + first_harmonic, rows_here, reached);
      }
    }

    Camera<float> grad_camera;
    const auto keep = [&](float value, float* array, int columns, int column) {
      if (!array || !mine.real) return;
      if (view == 0) array[row * columns + column] = reached ? value : 0.f;
      if (view > 0 && reached) atomicAdd(array + row * columns + column, value);
    };
    projection.vjp(grad_splat, grad_sight, grad_camera).for_each(grad.arrays, keep);
    keep(grad_base.x, grad.arrays.bases, 3, 0), keep(grad_base.y, grad.arrays.bases, 3, 1);
    keep(grad_base.z, grad.arrays.bases, 3, 2);
    if constexpr (kExtra == Extra::kHarmonicsStep) {
      const adam::FieldStep& step = grad.harmonics_step;
      if (*step.skip == 0.f) rows.descend(in.bands, step, first_harmonic, rows_here, reached);
    }
    if constexpr (kExtra == Extra::kCameras) {
      float* part =
          grad.cameras + (size_t(image) * ceil_div(in.count, kWarpSize) + mine.part) * Camera<float>::kSize;
      grad_camera.for_each([&](float value, int place) {
        const float total = warp_sum(reached ? value : 0.f);
        if (lane_id() == 0) part[place] = total;
      });
    }
  }
}

int blocks_for(int owners, int count) {
  return ceil_div(int64_t(owners) * ceil_div(count, kWarpSize), kProjectThreads / kWarpSize);
}

template <template <class> class Shape>
auto backward_kernel(bool with_cameras) {
  return with_cameras ? unproject_gradients<Shape, Extra::kCameras>
                      : unproject_gradients<Shape, Extra::kNothing>;
}

}  // namespace

template <>
int Projector<Cuda>::camera_parts(const ProjectInputs& in) const {
  return ceil_div(in.count, kWarpSize);
}

template <>
void Projector<Cuda>::forward(const ProjectInputs& in, const Projected& out) const {
  const auto kernel = in.arrays.quats ? project_gaussians<Axes> : project_gaussians<Covariance>;
  Stream(device).launch_blocks(kernel, blocks_for(in.images(), in.count), kProjectThreads, in, out);
}

template <>
void Projector<Cuda>::backward(const ProjectInputs& in, const ProjectGradients& grad) const {
  const auto kernel = grad.harmonics_step.values ? unproject_gradients<Axes, Extra::kHarmonicsStep>
                      : in.arrays.quats          ? backward_kernel<Axes>(grad.cameras)
                                                 : backward_kernel<Covariance>(grad.cameras);
  Stream(device).launch_blocks(kernel, blocks_for(in.scenes, in.count), kProjectThreads, in, grad);
}

}  // namespace rk::gaussians3d

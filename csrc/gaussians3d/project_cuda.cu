// Projection and SH on CUDA, forward and backward (gsplat: fully_fused_projection, spherical_harmonics).
//
// A thread projects a Gaussian. Its warp stages the rows of SH coefficients in shared memory, so that loads
// and stores are coalesced whatever the rows' size, and only the Gaussians that need them are read. The
// forward pass reads aligned rows directly.
#include <cuda_pipeline.h>

#include "core/tile_binning.cuh"
#include "gaussians3d/project_math.h"
#include "gaussians3d/rasterize_math.h"

namespace rk::gaussians3d {
namespace {

constexpr int kProjectThreads = 128;

// A warp's rows of SH coefficients in shared memory. The odd length of a row avoids bank conflicts.
class ShStaging {
 public:
  __device__ float* lane_row() { return rows_[lane_id()]; }

  // Starts copying the rows of the lanes that need them. The first lane's row starts at the value `first`.
  __device__ void read_async(const ProjectInputs& in, size_t first, bool needed) {
    __syncwarp();  // the previous rows have been used
    const unsigned rows = warp_ballot(needed);
    with_storage(in.sh_type, in.arrays.sh,
                 [&](const auto* sh) { copy_rows(in.sh_layout, sh + first, rows); });
    __pipeline_commit();
  }

  __device__ void wait() {
    __pipeline_wait_prior(0);
    __syncwarp();
  }

  // Writes `count` whole rows, with zeros in the rows that are not `filled` and in the unused columns.
  __device__ void write(const ShLayout& sh_layout, float* to, int count, bool filled) {
    const unsigned filled_mask = warp_ballot(filled);
    __syncwarp();
    for (int column = lane_id(); column < sh_layout.row_size; column += kWarpSize) {
      const unsigned rows = column < sh_layout.used() ? filled_mask : 0;
#pragma unroll 8
      for (int row = 0; row < count; ++row) {
        to[size_t(row) * sh_layout.row_size + column] = rows >> row & 1 ? rows_[row][column] : 0.f;
      }
    }
    __syncwarp();
  }

  __device__ void add(const ShLayout& sh_layout, float* to, bool filled) {
    const unsigned filled_mask = warp_ballot(filled);
    __syncwarp();
    for (int column = lane_id(); column < sh_layout.used(); column += kWarpSize) {
      for (unsigned remaining = filled_mask; remaining; remaining &= remaining - 1) {
        const int row = first_lane(remaining);
        // Uncontended: the atomic only avoids waiting for a load.
        atomicAdd(to + size_t(row) * sh_layout.row_size + column, rows_[row][column]);
      }
    }
    __syncwarp();
  }

  // Applies a sparse Adam step to the rows that are `filled` with a gradient. The warp's rows start at the
  // float `first`. The lanes take the used floats of those rows in turn, so none idles on the other rows.
  __device__ void apply_adam(const ShLayout& sh_layout, const adam::GroupStep& step, size_t first,
                             bool filled) {
    constexpr int kInFlight = 12;
    const unsigned filled_mask = warp_ballot(filled);
    if (filled) filled_rows_[__popc(filled_mask & lanemask_lt())] = lane_id();
    __syncwarp();
    const int used = sh_layout.used(), floats = __popc(filled_mask) * used;
    const float inv_used = 1.f / used;
    float *params = step.params + first, *exp_avg = step.exp_avg + first,
          *exp_avg_sq = step.exp_avg_sq + first;
    for (int begin = lane_id(); begin < floats; begin += kInFlight * kWarpSize) {
      float grads[kInFlight], values[kInFlight], m1[kInFlight], m2[kInFlight];
      int offsets[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int at = begin + k * kWarpSize;
        if (at >= floats) break;
        const int rank = int((at + .5f) * inv_used);  // exact, for indices this small
        const int row = filled_rows_[rank], column = at - rank * used;
        offsets[k] = row * sh_layout.row_size + column, grads[k] = rows_[row][column];
        values[k] = params[offsets[k]], m1[k] = exp_avg[offsets[k]], m2[k] = exp_avg_sq[offsets[k]];
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (begin + k * kWarpSize >= floats) break;
        step.update_plain(grads[k], values[k], m1[k], m2[k]);
        params[offsets[k]] = values[k], exp_avg[offsets[k]] = m1[k], exp_avg_sq[offsets[k]] = m2[k];
      }
    }
  }

 private:
  __device__ void copy_rows(const ShLayout& sh_layout, const float* from, unsigned rows) {
    const int lane = lane_id();
    for (; rows; rows &= rows - 1) {
      const int row = first_lane(rows);
      const float* source = from + size_t(row) * sh_layout.row_size + lane;
      if (lane < sh_layout.used()) __pipeline_memcpy_async(&rows_[row][lane], source, sizeof(float));
      if (lane + kWarpSize < sh_layout.used())
        __pipeline_memcpy_async(&rows_[row][lane + kWarpSize], source + kWarpSize, sizeof(float));
    }
  }

  // 16-bit values are converted on the way, so they pass through registers, several rows at a time.
  template <class Half>
  __device__ void copy_rows(const ShLayout& sh_layout, const Half* from, unsigned rows) {
    constexpr int kInFlight = 8;
    const int low = lane_id(), high = low + kWarpSize;
    while (rows) {
      Half values[kInFlight][2];
      unsigned unread = rows;
#pragma unroll
      for (int k = 0; k < kInFlight; ++k, unread &= unread - 1) {
        const Half* source = from + ptrdiff_t(first_lane(unread)) * sh_layout.row_size;
        values[k][0] = unread && low < sh_layout.used() ? source[low] : Half{};
        values[k][1] = unread && high < sh_layout.used() ? source[high] : Half{};
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k, rows &= rows - 1) {
        if (rows) rows_[first_lane(rows)][low] = values[k][0];
        if (rows && high < sh_layout.used()) rows_[first_lane(rows)][high] = values[k][1];
      }
    }
  }

  float rows_[kWarpSize][3 * kMaxShCoeffs + 1];
  uint8_t filled_rows_[kWarpSize];
};

// A warp's 32 Gaussians of one image or scene. Lanes past the end repeat the last Gaussian.
struct WarpAssignment {
  int batch_index, chunk, first, index;
  bool valid;

  __device__ WarpAssignment(int count, unsigned block) {
    const unsigned warp = block * (kProjectThreads / kWarpSize) + threadIdx.x / kWarpSize,
                   chunks = ceil_div(count, kWarpSize);
    batch_index = warp / chunks, chunk = warp - batch_index * chunks, first = chunk * kWarpSize;
    valid = first + lane_id() < count, index = valid ? first + lane_id() : count - 1;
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

// The forward pass's two ways to read SH. All lanes call `with_row`, which calls use(layout, row) in those
// that need theirs. `first_row` is the first lane's.
struct StagedRows {
  static constexpr int kMinBlocks = 7;

  template <class Use>
  __device__ static void with_row(const ProjectInputs& in, size_t first_row, bool needed, Use use) {
    __shared__ ShStaging warp_staging[kProjectThreads / kWarpSize];
    ShStaging& staging = warp_staging[threadIdx.x / kWarpSize];
    staging.read_async(in, first_row * in.sh_layout.row_size, needed);
    staging.wait();
    if (needed) use(in.sh_layout, staging.lane_row());
  }
};

// Rows that start at multiples of 16 bytes go straight into registers, in fewer instructions.
struct AlignedRows {
  static constexpr int kMinBlocks = 6, kLoadBytes = 16;

  static bool suits(const ProjectInputs& in) {
    const size_t row_bytes = in.sh_layout.row_size * storage_size(in.sh_type);
    return in.sh_layout.first == 0 &&
           (reinterpret_cast<uintptr_t>(in.arrays.sh) | row_bytes) % kLoadBytes == 0;
  }

  template <class Use>
  __device__ static void with_row(const ProjectInputs& in, size_t first_row, bool needed, Use use) {
    if (!needed) return;
    float row[3 * kMaxShCoeffs];
    with_storage(in.sh_type, in.arrays.sh, [&]<class T>(const T* sh) {
      constexpr int kPerLoad = kLoadBytes / sizeof(T), kLoads = 3 * kMaxShCoeffs / kPerLoad;
      const uint4* from =
          reinterpret_cast<const uint4*>(sh + (first_row + lane_id()) * in.sh_layout.row_size);
      uint4 loaded[kLoads];
#pragma unroll
      for (int k = 0; k < kLoads; ++k)
        loaded[k] = k * kPerLoad < in.sh_layout.used() ? __ldg(from + k) : uint4{};
      T values[3 * kMaxShCoeffs];
      memcpy(values, loaded, sizeof values);
#pragma unroll
      for (int k = 0; k < 3 * kMaxShCoeffs; ++k) row[k] = values[k];
    });
    use(ShLayout{0, in.sh_layout.end}, row);  // a constant `first` keeps the row in registers
  }
};

// Forward projection. A block does the work of several, so that it flushes the depth keys' histogram once.
template <template <class> class Shape, class Rows>
__global__ void __launch_bounds__(kProjectThreads, Rows::kMinBlocks)
    project_fwd_kernel(const ProjectInputs in, ProjectOutputs out, DepthKeys depth_keys, int blocks) {
  __shared__ DigitHistogram histogram;
  DepthKeyWriter writer(depth_keys, histogram);
  for (int block = blockIdx.x; block < blocks; block += gridDim.x) {
    const WarpAssignment work(in.count, block);
    if (work.batch_index >= in.images()) break;
    const size_t scene_start = size_t(work.batch_index / in.views) * in.count, row = scene_start + work.index;
    const Camera<float> camera = in.cameras.at<float>(work.batch_index);
    const auto gaussian = read_gaussian<Shape>(in, row);
    const Projection<float, Shape> projection(in, camera, gaussian);
    bool visible = work.valid && projection.visible();
    Float3 color = {};
    if (in.has_sh) {
      const Float3 base_color = in.base_color(row), view_dir = camera.view_dir(gaussian.mean);
      Rows::with_row(in, scene_start + work.first, visible, [&](const ShLayout& layout, const float* coeffs) {
        const ShColor sh_color(layout, coeffs, base_color, view_dir);
        if ((visible = sh_color.finite())) color = in.exposed(sh_color.color());
      });
    }
    if (!work.valid) continue;
    const size_t primitive = size_t(work.batch_index) * in.count + work.index;
    Splat splat = visible ? projection.splat : Splat{};
    if (visible || !out.skips_culled) out.splats[primitive] = splat;
    if (in.has_sh) store3(out.colors + 3 * primitive, color);
    if (out.radii)
      write_extras(out, primitive, splat, visible ? projection.radii.x : 0.f,
                   visible ? projection.radii.y : 0.f);
    // Hides where the values came from, so that the box rounds as it does in the kernels that load them.
    splat.for_each([](float& value, int) { asm("" : "+f"(value)); });
    if (depth_keys.keys) writer.write(int(primitive), Footprints::from_splat(splat));
  }
  writer.finish();
}

// What the backward pass computes besides the Gaussians' gradients.
enum class BackwardExtra { kNone, kCameras, kShStep };

// Backward projection. A thread loops over the scene's cameras for its Gaussian, so its sums have a fixed
// order.
template <template <class> class Shape, BackwardExtra kExtra>
__global__ void __launch_bounds__(kProjectThreads, 4)
    project_bwd_kernel(const ProjectInputs in, ProjectGradients grad) {
  __shared__ ShStaging warp_staging[kProjectThreads / kWarpSize];
  ShStaging& staging = warp_staging[threadIdx.x / kWarpSize];
  const WarpAssignment work(in.count, blockIdx.x);
  if (work.batch_index >= in.scenes) return;
  const size_t row = size_t(work.batch_index) * in.count + work.index;
  const size_t sh_offset = (size_t(work.batch_index) * in.count + work.first) * in.sh_layout.row_size;
  const int rows_here = vmin(kWarpSize, in.count - work.first),
            views = kExtra == BackwardExtra::kShStep ? 1 : in.views;
  const auto gaussian = read_gaussian<Shape>(in, row);

  for (int view = 0; view < views; ++view) {
    const int image = work.batch_index * in.views + view;
    const size_t primitive = size_t(image) * in.count + work.index;
    const Splat grad_splat = grad.splat(primitive);
    const Float3 grad_color = grad.color(primitive);
    bool has_grad = work.valid && has_gradient(grad_splat, grad_color);
    if (in.has_sh) staging.read_async(in, sh_offset, has_grad);
    const Camera<float> camera = in.cameras.at<float>(image);
    const Projection<float, Shape> projection(in, camera, gaussian);
    has_grad = has_grad && projection.visible();

    Float3 grad_base_color = {}, grad_view_dir = {};
    if (in.has_sh) {
      const Float3 base_color = in.base_color(row);
      staging.wait();
      if (has_grad) {
        const ShColor sh_color(in.sh_layout, staging.lane_row(), base_color, camera.view_dir(gaussian.mean));
        if ((has_grad = sh_color.finite()))
          grad_base_color = sh_color.base_color_vjp(in.exposed_vjp(grad_color));
        grad_view_dir = sh_color.vjp(grad_base_color, staging.lane_row());
      }
      if (float* to = grad.arrays.sh; to && kExtra != BackwardExtra::kShStep) {
        view ? staging.add(in.sh_layout, to + sh_offset, has_grad)
             : staging.write(in.sh_layout, to + sh_offset, rows_here, has_grad);
      }
    }

    Camera<float> grad_camera;
    const auto write_grad = [&](float value, float* array, int columns, int column) {
      if (!array || !work.valid) return;
      if (view == 0) array[row * columns + column] = has_grad ? value : 0.f;
      if (view > 0 && has_grad) atomicAdd(array + row * columns + column, value);
    };
    projection.vjp(grad_splat, grad_view_dir, grad_camera).for_each(grad.arrays, write_grad);
    write_grad(grad_base_color.x, grad.arrays.base_colors, 3, 0);
    write_grad(grad_base_color.y, grad.arrays.base_colors, 3, 1);
    write_grad(grad_base_color.z, grad.arrays.base_colors, 3, 2);
    if constexpr (kExtra == BackwardExtra::kShStep) {
      const adam::GroupStep& step = grad.sh_step;
      if (*step.skip == 0.f) staging.apply_adam(in.sh_layout, step, sh_offset, has_grad);
    }
    if constexpr (kExtra == BackwardExtra::kCameras) {
      float* partial =
          grad.cameras + (size_t(image) * ceil_div(in.count, kWarpSize) + work.chunk) * Camera<float>::kSize;
      grad_camera.for_each([&](float value, int column) {
        const float total = warp_sum(has_grad ? value : 0.f);
        if (lane_id() == 0) partial[column] = total;
      });
    }
  }
}

int blocks_for(int batch_size, int count) {
  return ceil_div(int64_t(batch_size) * ceil_div(count, kWarpSize), kProjectThreads / kWarpSize);
}

template <template <class> class Shape, class Rows>
void launch_forward(const Stream& stream, const ProjectInputs& in, const ProjectOutputs& out,
                    const DepthKeys& depth_keys) {
  constexpr auto kKernel = project_fwd_kernel<Shape, Rows>;
  const int blocks = blocks_for(in.images(), in.count);
  stream.launch_blocks(kKernel, vmin(blocks, resident_blocks<kKernel, kProjectThreads>()), kProjectThreads,
                       in, out, depth_keys, blocks);
}

template <template <class> class Shape>
auto backward_kernel(bool with_cameras) {
  return with_cameras ? project_bwd_kernel<Shape, BackwardExtra::kCameras>
                      : project_bwd_kernel<Shape, BackwardExtra::kNone>;
}

}  // namespace

template <>
int Projector<Cuda>::num_camera_partials(const ProjectInputs& in) const {
  return ceil_div(in.count, kWarpSize);
}

template <>
void Projector<Cuda>::forward(const ProjectInputs& in, const ProjectOutputs& out) const {
  const Stream stream(device);
  DepthKeys depth_keys = {};
  if (out.binning_workspace) {
    Arena arena(out.binning_workspace);
    depth_keys = CudaTileBinning(arena, in.grid()).begin_depth_keys(stream);
  }
  if (!in.arrays.quats) return launch_forward<Cov3D, StagedRows>(stream, in, out, depth_keys);
  if (AlignedRows::suits(in)) return launch_forward<QuatScale, AlignedRows>(stream, in, out, depth_keys);
  launch_forward<QuatScale, StagedRows>(stream, in, out, depth_keys);
}

template <>
void Projector<Cuda>::backward(const ProjectInputs& in, const ProjectGradients& grad) const {
  const auto kernel = grad.sh_step.params ? project_bwd_kernel<QuatScale, BackwardExtra::kShStep>
                      : in.arrays.quats   ? backward_kernel<QuatScale>(grad.cameras)
                                          : backward_kernel<Cov3D>(grad.cameras);
  Stream(device).launch_blocks(kernel, blocks_for(in.scenes, in.count), kProjectThreads, in, grad);
}

}  // namespace rk::gaussians3d

// The fused training step of 3D Gaussians: forward pass, loss and backward pass for one view in one call,
// with no autograd and no synchronisation with the device.
#include <nanobind/stl/array.h>

#include "gaussians3d/mcmc_noise.h"
#include "gaussians3d/planes.h"
#include "gaussians3d/project.h"
#include "gaussians3d/rasterize.h"
#include "ssim/bind.h"
#include "surface_loss/bind.h"

namespace rk::gaussians3d {
namespace {

using namespace nb::literals;

constexpr int kColors = ssim::PhotometricLossTask::kColors;

// The first part of the workspace, which lasts for the whole step.
struct StepBuffers {
  Splat* splats;
  float* colors;
  int* lists;
  Exposure* exposure;
  float* exposure_partials;

  StepBuffers(Arena& arena, const TileGrid& grid, int capacity)
      : splats(arena.allocate<Splat>(grid.count)),
        colors(arena.allocate<float>(size_t(grid.count) * kColors)),
        lists(arena.allocate<int>(TileLists::size(grid, capacity))),
        exposure(arena.allocate<Exposure>(1)),
        exposure_partials(arena.allocate<float>(kMaxPartials * kExposureSize)) {}
};

// Scratch for tile binning, in the rest of the workspace.
struct BinningScratch {
  uint8_t *count_workspace, *sort_scratch;

  BinningScratch(Arena& arena, const Device& device, const RasterizeInputs& in, int capacity) {
    dispatch<TileBinner>(device, [&](auto backend) {
      count_workspace = arena.allocate<uint8_t>(backend.count_bytes(in));
      sort_scratch = arena.allocate<uint8_t>(backend.scratch_bytes(in, capacity));
    });
  }
};

// The same inputs for the pass that blends the planes.
RasterizeInputs for_planes(RasterizeInputs in, const PlaneBuffers& planes) {
  in.colors = reinterpret_cast<const float*>(planes.planes), in.channels = kPlaneChannels;
  in.backgrounds = nullptr, in.depth_limits = planes.depth_limits, in.pool = {};
  return in;
}

// Scratch for rasterisation and its backward pass; aliases the binning scratch.
struct RasterScratch {
  float *color, *grad_color, *states, *grad_colors;
  Splat* grad_splats;
  uint8_t* backward_scratch;
  SegmentPool pool;
  // Only for a step with a surface loss:
  PlaneBuffers planes = {};
  float* alpha = nullptr;
  uint8_t* loss_scratch = nullptr;

  RasterScratch(Arena& arena, const Device& device, const RasterizeInputs& in, int capacity,
                bool with_surfaces)
      : pool(arena, device, in.grid, kColors) {
    const size_t count = in.grid.count, pixels = in.grid.pixels();
    color = arena.allocate<float>(pixels * kColors), grad_color = arena.allocate<float>(pixels * kColors);
    states = arena.allocate<float>(pixels * PixelStates<float>::kPlanes);
    grad_splats = arena.allocate<Splat>(count), grad_colors = arena.allocate<float>(count * kColors);
    backward_scratch = arena.allocate<uint8_t>(dispatch<Rasterizer>(device, [&](auto backend) {
      return vmax(backend.backward_bytes(in, capacity),
                  with_surfaces ? backend.backward_bytes(for_planes(in, planes), capacity) : 0);
    }));
    if (!with_surfaces) return;
    planes = PlaneBuffers(arena, count, pixels), alpha = arena.allocate<float>(pixels);
    loss_scratch = arena.allocate<uint8_t>(arena_bytes<surface_loss::Scratch>(pixels));
  }
};

// Rasterises the splats' colours, takes the photometric loss, and writes the splats' gradients. For a surface
// loss it also writes alpha and the expected depth.
void rasterize_colors(const ssim::PhotometricLoss& photo, const RasterizeInputs& in, const TileLists& lists,
                      const RasterScratch& raster) {
  const size_t pixels = in.grid.pixels();
  dispatch<Rasterizer>(photo.device(), [&](auto backend) {
    backend.forward(in, lists,
                    {raster.color, raster.alpha, raster.planes.depth_limits, {raster.states, pixels}});
    photo.loss_and_grad(raster.color, raster.grad_color);
    backend.backward(in, raster.backward_scratch, lists,
                     {.color = raster.grad_color,
                      .states = {raster.states, pixels},
                      .splats = raster.grad_splats,
                      .colors = raster.grad_colors});
  });
}

// Then the same for their planes and the surface loss, which adds to those gradients.
void rasterize_planes(const surface_loss::SurfaceLoss& loss, const PlaneInputs& plane_in,
                      const RasterizeInputs& in, const TileLists& lists, const RasterScratch& raster) {
  const size_t pixels = in.grid.pixels();
  const PlaneBuffers& planes = raster.planes;
  float* blended = &planes.blended->normal.x;
  dispatch<Rasterizer>(loss.device(), [&]<class Backend>(Rasterizer<Backend> rasterizer) {
    const PlaneKernels<Backend> kernels = {loss.device()};
    kernels.prepare(plane_in, planes);
    rasterizer.forward(in, lists, {blended, planes.alpha, planes.depth, {raster.states, pixels}});
    kernels.resolve(plane_in, planes);
    loss.loss_and_grad(planes.surface, raster.alpha, planes.grad_surface, raster.loss_scratch);
    kernels.resolve_bwd(plane_in, planes);
    rasterizer.backward(in, raster.backward_scratch, lists,
                        {.color = blended,
                         .depth = planes.depth,
                         .states = {raster.states, pixels},
                         .splats = planes.grad_splats,
                         .colors = &planes.grad_planes->normal.x});
    kernels.add_grad_splats(plane_in, planes, raster.grad_splats);
  });
}

// The step for one set of Gaussians. It keeps its arrays alive, so the pointers stay valid.
class TrainStep {
 public:
  // In the order of GaussianArrays.
  using Arrays = std::array<Array<float>, 6>;

  // The gradients are overwritten. `overflowed` is set if a view has more intersections than the capacity.
  TrainStep(const Device& device, Arrays params, Arrays grads, OptionalInput exposure,
            OptionalOutput grad_exposure, Array<int64_t> max_isects, Array<float> overflowed,
            bool antialiased, float near, float far, float blur)
      : keep_alive_{params, grads},
        exposure_arrays_{exposure, grad_exposure},
        max_isects_(max_isects),
        overflowed_(overflowed),
        overflow_{checked_data(max_isects, 1, device, "max_isects"),
                  checked_data(overflowed, 1, device, "overflowed")} {
    const int count = int(params[0].shape(0)), row_size = int(params[5].size() / vmax(count, 1));
    in_ = {.scenes = 1,
           .views = 1,
           .count = count,
           .has_sh = true,
           .sh_layout = {1, 1, row_size},
           .antialiased = antialiased,
           .near = near,
           .far = far,
           .blur = blur};
    in_.arrays = pointers<const float>(params, device), grads_ = pointers<float>(grads, device);
    const size_t exposure_size = exposure ? exposure->size() : 0;
    exposure_ = {checked_data(exposure, exposure_size, device, "exposure"),
                 checked_data(grad_exposure, exposure_size, device, "grad_exposure"),
                 int(exposure_size / kExposureSize)};
  }

  size_t workspace_bytes(const Device& device, int width, int height, int capacity,
                         bool with_surfaces) const {
    const RasterizeInputs in = rasterize_inputs(width, height);
    return arena_bytes<StepBuffers>(in.grid, capacity) +
           vmax(arena_bytes<BinningScratch>(device, in, capacity),
                arena_bytes<RasterScratch>(device, in, capacity, with_surfaces));
  }

  // With `adam_step`, the backward projection applies its SH group, and does not write the SH gradient.
  void forward_backward(const ssim::PhotometricLoss& photo,
                        std::optional<const surface_loss::SurfaceLoss*> surface, float flatness, int view,
                        FloatInput viewmat, FloatInput intrinsics, int camera_model, int sh_degree,
                        Workspace workspace, int capacity, std::optional<adam::Step*> adam_step) const {
    const Device& device = photo.device();
    const int width = photo.shape().width, height = photo.shape().height;
    ProjectInputs in = in_;
    in.cameras = checked_cameras(viewmat, intrinsics, 1, width, height, camera_model, device);
    in.sh_layout.end = (sh_degree + 1) * (sh_degree + 1);
    if (in.sh_layout.end > kMaxShCoeffs || in.sh_layout.used() > in.sh_layout.row_size) {
      throw std::invalid_argument("sh: too few coefficients for the degree");
    }
    if (surface && !(*surface)->has_size(width, height))
      throw std::invalid_argument("surface: has another size");
    RasterizeInputs raster_in = rasterize_inputs(width, height);
    Arena arena(checked_data(workspace, workspace_bytes(device, width, height, capacity, bool(surface)),
                             device, "workspace"));
    const StepBuffers buffers(arena, raster_in.grid, capacity);
    raster_in.splats = buffers.splats, raster_in.colors = buffers.colors;
    raster_in.backgrounds = photo.background();
    const TileLists lists(raster_in.grid, buffers.lists, TileLists::size(raster_in.grid, capacity));
    ExposureTable exposure = exposure_;
    if (exposure.rows) {
      if (view < 0 || view >= exposure.views) throw std::invalid_argument("view: has no exposure");
      exposure.view = view, in.exposure = buffers.exposure;
      dispatch<ExposureKernels>(device, [&](auto backend) { backend.forward(exposure, buffers.exposure); });
    }

    Arena binning_arena = arena;
    const BinningScratch binning(binning_arena, device, raster_in, capacity);
    raster_in.has_depth_keys = device.is_cuda();
    const ProjectOutputs projected = {.splats = buffers.splats,
                                      .colors = buffers.colors,
                                      .binning_workspace = binning.count_workspace,
                                      .skips_culled = !surface && flatness == 0.f};
    dispatch<Projector>(device, [&](auto backend) { backend.forward(in, projected); });
    dispatch<TileBinner>(device, [&](auto backend) {
      backend.bin_with_capacity(raster_in, binning.count_workspace, binning.sort_scratch, lists, overflow_);
    });

    const RasterScratch raster(arena, device, raster_in, capacity, bool(surface));
    raster_in.pool = raster.pool;
    rasterize_colors(photo, raster_in, lists, raster);
    const PlaneInputs plane_in = {in.arrays, in.cameras, in.count, buffers.splats};
    if (surface) rasterize_planes(**surface, plane_in, for_planes(raster_in, raster.planes), lists, raster);
    if (exposure.grad_rows) {
      dispatch<ExposureKernels>(device, [&](auto backend) {
        backend.backward(exposure, buffers.exposure, buffers.colors, raster.grad_colors, in.count,
                         buffers.exposure_partials);
      });
    }
    ProjectGradients project_grad = {
        .splats = raster.grad_splats, .colors = raster.grad_colors, .arrays = grads_};
    if (adam_step) project_grad.sh_step = (*adam_step)->split_off(in.arrays.sh);
    dispatch<Projector>(device, [&](auto backend) { backend.backward(in, project_grad); });
    dispatch<PlaneKernels>(device, [&](auto backend) {
      if (surface) backend.planes_bwd(plane_in, raster.planes, grads_);
      if (flatness != 0.f) backend.flatness_bwd(plane_in, flatness, grads_);
    });
  }

 private:
  RasterizeInputs rasterize_inputs(int width, int height) const {
    return {.grid = {{1, in_.count, width, height}}, .channels = kColors, .images_per_color_set = 1};
  }

  template <class Float>
  GaussianArrays<Float> pointers(const Arrays& arrays, const Device& device) const {
    const size_t rows = in_.count;
    return {checked_data(arrays[0], rows * 3, device, "means"),
            checked_data(arrays[1], rows * 4, device, "quats"),
            checked_data(arrays[2], rows * 3, device, "scales"),
            checked_data(arrays[3], rows, device, "opacities"),
            checked_data(arrays[4], rows * kColors, device, "colors"),
            checked_data(arrays[5], rows * in_.sh_layout.row_size, device, "sh")};
  }

  Arrays keep_alive_[2];
  std::pair<OptionalInput, OptionalOutput> exposure_arrays_;
  Array<int64_t> max_isects_;
  Array<float> overflowed_;
  OverflowStatus overflow_;
  ProjectInputs in_;
  GaussianArrays<float> grads_;
  ExposureTable exposure_;
};

// The MCMC noise of one set of Gaussians. It keeps its arrays alive, so the pointers stay valid.
class NoiseInjector {
 public:
  NoiseInjector(const Device& device, Array<float> means, FloatInput quats, FloatInput scales,
                FloatInput opacities, FloatInput skip)
      : means_(means), keep_alive_{quats, scales, opacities, skip} {
    const size_t rows = opacities.size();
    noise_ = {checked_data(means, rows * 3, device, "means"),
              checked_data(quats, rows * 4, device, "quats"),
              checked_data(scales, rows * 3, device, "scales"),
              checked_data(opacities, rows, device, "opacities"),
              int(rows),
              checked_data(skip, 1, device, "skip")};
  }

  void inject(const Device& device, uint64_t seed, float noise_scale) const {
    McmcNoise noise = noise_;
    noise.seed = seed, noise.noise_scale = noise_scale;
    run_on<NoiseKernel>(device, noise);
  }

 private:
  Array<float> means_;
  FloatInput keep_alive_[4];
  McmcNoise noise_;
};

}  // namespace

void bind_training(nb::module_ module) {
  nb::class_<TrainStep>(module, "TrainStep",
                        "The fused forward pass, loss and backward pass of 3D Gaussians.")
      .def(nb::init<const Device&, TrainStep::Arrays, TrainStep::Arrays, OptionalInput, OptionalOutput,
                    Array<int64_t>, Array<float>, bool, float, float, float>(),
           "device"_a, "params"_a, "grads"_a, "exposure"_a.none(), "grad_exposure"_a.none(), "max_isects"_a,
           "overflowed"_a, "antialiased"_a, "near"_a, "far"_a, "blur"_a,
           "`params` and `grads` are each means, quats, scales, opacities, base colours and SH, with a row "
           "for each Gaussian. `exposure` is (views, 2, 3).")
      .def("workspace_bytes", &TrainStep::workspace_bytes, "device"_a, "width"_a, "height"_a, "capacity"_a,
           "with_surfaces"_a,
           "Returns the bytes of the workspace for one view with up to `capacity` intersections.")
      .def("forward_backward", &TrainStep::forward_backward, "photo"_a, "surface"_a.none(), "flatness"_a,
           "view"_a, "viewmat"_a, "intrinsics"_a, "camera_model"_a, "sh_degree"_a, "workspace"_a,
           "capacity"_a, "adam_step"_a.none(), ReleaseGil(),
           "Overwrites `grads` and `grad_exposure` for one view, and sets `overflowed` if the tile lists "
           "overflow. The SH group of `adam_step` is applied instead of writing its gradient. `flatness` "
           "weights the mean of the smallest scales.");
  nb::class_<NoiseInjector>(module, "NoiseInjector", "The MCMC position noise of one set of 3D Gaussians.")
      .def(nb::init<const Device&, Array<float>, FloatInput, FloatInput, FloatInput, FloatInput>(),
           "device"_a, "means"_a, "quats"_a, "scales"_a, "opacities"_a, "skip"_a,
           "Takes arrays with a row for each Gaussian, and the one float `skip`.")
      .def("inject", &NoiseInjector::inject, "device"_a, "seed"_a, "noise_scale"_a, ReleaseGil(),
           "Adds noise to the means of nearly transparent Gaussians, unless `skip` is set.");
}

}  // namespace rk::gaussians3d

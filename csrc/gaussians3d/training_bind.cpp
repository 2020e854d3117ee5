// The gradient of one photo's loss in one call, with no autograd and no wait for the device.
#include <nanobind/stl/array.h>

#include "gaussians3d/mcmc_noise.h"
#include "gaussians3d/project.h"
#include "gaussians3d/rasterize.h"
#include "ssim/bind.h"

namespace rk::gaussians3d {
namespace {

constexpr int kColors = ssim::PhotoLoss::kColors;

// The first part of the workspace, which lasts for the whole step.
struct Lasting {
  Splat* splats;
  float* colors;
  int* lists;

  Lasting(Arena& arena, const TileGrid& grid, int capacity)
      : splats(arena.allocate<Splat>(grid.count)),
        colors(arena.allocate<float>(size_t(grid.count) * kColors)),
        lists(arena.allocate<int>(TileLists::size(grid, capacity))) {}
};

// The rest, until the lists are made.
struct Listing {
  uint8_t *count_intersections, *sorting;

  Listing(Arena& arena, const Device& device, const RasterizeInputs& in, int capacity) {
    dispatch<TileBinner>(device, [&](auto backend) {
      count_intersections = arena.allocate<uint8_t>(backend.count_bytes(in));
      sorting = arena.allocate<uint8_t>(backend.scratch_bytes(in, capacity));
    });
  }
};

// The rest, from then on.
struct Drawing {
  float *color, *grad_color, *alpha, *depth, *states, *grad_colors;
  Splat* grad_splats;
  uint8_t* unblending;

  Drawing(Arena& arena, const Device& device, const RasterizeInputs& in, int capacity) {
    const size_t count = in.grid.count, pixels = in.grid.pixels();
    color = arena.allocate<float>(pixels * kColors), grad_color = arena.allocate<float>(pixels * kColors);
    alpha = arena.allocate<float>(pixels), depth = arena.allocate<float>(pixels);
    states = arena.allocate<float>(pixels * PixelStates<float>::kPlanes);
    grad_splats = arena.allocate<Splat>(count), grad_colors = arena.allocate<float>(count * kColors);
    unblending = arena.allocate<uint8_t>(
        dispatch<Rasterizer>(device, [&](auto backend) { return backend.backward_bytes(in, capacity); }));
  }
};

// It holds its arrays, so the pointers stay good while it lives.
class Training {
 public:
  // In the order of GaussianArrays.
  using Arrays = std::array<Array<float>, 6>;

  // The gradients are overwritten. `overflowed` is set if an image's pairs pass the capacity.
  Training(const Device& device, Arrays values, Arrays gradients, Array<int64_t> max_isects,
           Array<float> overflowed, bool antialiased, float near, float far, float blur)
      : held_{values, gradients},
        max_isects_(max_isects),
        overflowed_(overflowed),
        overflow_{checked_data(max_isects, 1, device, "most_pairs"),
                  checked_data(overflowed, 1, device, "overflowed")} {
    const int count = int(values[0].shape(0)), row_size = int(values[5].size() / vmax(count, 1));
    in_ = {.scenes = 1,
           .views = 1,
           .count = count,
           .shaded = true,
           .bands = {1, 1, row_size},
           .antialiased = antialiased,
           .near = near,
           .far = far,
           .blur = blur};
    in_.arrays = pointers<const float>(values, device), grads_ = pointers<float>(gradients, device);
    means_ = values[0].data();
  }

  size_t workspace_bytes(const Device& device, int width, int height, int capacity) const {
    const RasterizeInputs in = blending(width, height);
    return arena_bytes<Lasting>(in.grid, capacity) +
           vmax(arena_bytes<Listing>(device, in, capacity), arena_bytes<Drawing>(device, in, capacity));
  }

  // Given Adam's step, the GPU takes the harmonics' part of it at once, in place of writing their gradient.
  void differentiate(const ssim::Photo& photo, FloatInput viewmat, FloatInput intrinsics, int camera_model,
                     int degree, Workspace workspace, int capacity, std::optional<adam::Step*> step) const {
    const Device& device = photo.device();
    const int width = photo.extent().width, height = photo.extent().height;
    ProjectInputs in = in_;
    in.cameras = checked_cameras(viewmat, intrinsics, 1, width, height, camera_model, device);
    in.bands.end = (degree + 1) * (degree + 1);
    if (in.bands.end > kMaxHarmonics || in.bands.used() > in.bands.row_size) {
      throw std::invalid_argument("harmonics: too few for the degree");
    }
    RasterizeInputs blend = blending(width, height);
    Arena arena(
        checked_data(workspace, workspace_bytes(device, width, height, capacity), device, "workspace"));
    const Lasting lasting(arena, blend.grid, capacity);
    blend.splats = lasting.splats, blend.colors = lasting.colors, blend.backgrounds = photo.background();
    const TileLists lists(blend.grid, lasting.lists, TileLists::size(blend.grid, capacity));
    dispatch<Projector>(device, [&](auto backend) { backend.forward(in, {lasting.splats, lasting.colors}); });

    Arena borrowed = arena;
    const Listing listing(borrowed, device, blend, capacity);
    dispatch<TileBinner>(device, [&](auto backend) {
      backend.bin_with_capacity(blend, listing.count_intersections, listing.sorting, lists, overflow_);
    });

    const Drawing at(arena, device, blend, capacity);
    const size_t pixels = blend.grid.pixels();
    const RasterizeOutputs drawn = {at.color, at.alpha, at.depth, {at.states, pixels}};
    dispatch<Rasterizer>(device, [&](auto backend) { backend.forward(blend, lists, drawn); });
    photo.compare(at.color, at.grad_color);
    const RasterizeGradients grad = {.color = at.grad_color,
                                     .states = {at.states, pixels},
                                     .splats = at.grad_splats,
                                     .colors = at.grad_colors};
    dispatch<Rasterizer>(device, [&](auto backend) { backend.backward(blend, at.unblending, lists, grad); });
    ProjectGradients through = {.splats = at.grad_splats, .colors = at.grad_colors, .arrays = grads_};
    if (step && device.is_cuda()) through.harmonics_step = (*step)->split_off(in.arrays.harmonics);
    dispatch<Projector>(device, [&](auto backend) { backend.backward(in, through); });
  }

  void jostle(const Device& device, uint64_t seed, float strength) const {
    const McmcNoise walk = {
        means_, in_.arrays.quats, in_.arrays.scales, in_.arrays.opacities, in_.count, overflow_.overflowed,
        seed,   strength};
    run_on<NoiseKernel>(device, walk);
  }

 private:
  RasterizeInputs blending(int width, int height) const {
    return {.grid = {{1, in_.count, width, height}}, .channels = kColors, .sharing = 1};
  }

  template <class Float>
  GaussianArrays<Float> pointers(const Arrays& arrays, const Device& device) const {
    const size_t rows = in_.count;
    return {checked_data(arrays[0], rows * 3, device, "means"),
            checked_data(arrays[1], rows * 4, device, "quats"),
            checked_data(arrays[2], rows * 3, device, "scales"),
            checked_data(arrays[3], rows, device, "opacities"),
            checked_data(arrays[4], rows * kColors, device, "colors"),
            checked_data(arrays[5], rows * in_.bands.row_size, device, "harmonics")};
  }

  Arrays held_[2];
  Array<int64_t> max_isects_;
  Array<float> overflowed_;
  OverflowStatus overflow_;
  ProjectInputs in_;
  GaussianArrays<float> grads_;
  float* means_;
};

}  // namespace

void bind_training(nb::module_ module) {
  nb::class_<Training>(module, "Training")
      .def(nb::init<const Device&, Training::Arrays, Training::Arrays, Array<int64_t>, Array<float>, bool,
                    float, float, float>())
      .def("workspace_bytes", &Training::workspace_bytes)
      .def("differentiate", &Training::differentiate, ReleaseGil())
      .def("jostle", &Training::jostle, ReleaseGil());
}

}  // namespace rk::gaussians3d

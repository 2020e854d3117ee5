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
      : splats(arena.take<Splat>(grid.count)),
        colors(arena.take<float>(size_t(grid.count) * kColors)),
        lists(arena.take<int>(TileLists::size(grid, capacity))) {}
};

// The rest, until the lists are made.
struct Listing {
  uint8_t *survey, *sorting;

  Listing(Arena& arena, const Device& device, const BlendInputs& in, int capacity) {
    dispatch<Lister>(device, [&](auto on) {
      survey = arena.take<uint8_t>(on.survey_bytes(in));
      sorting = arena.take<uint8_t>(on.scratch_bytes(in, capacity));
    });
  }
};

// The rest, from then on.
struct Drawing {
  float *color, *grad_color, *alpha, *depth, *states, *grad_colors;
  Splat* grad_splats;
  uint8_t* unblending;

  Drawing(Arena& arena, const Device& device, const BlendInputs& in, int capacity) {
    const size_t count = in.grid.count, pixels = in.grid.pixels();
    color = arena.take<float>(pixels * kColors), grad_color = arena.take<float>(pixels * kColors);
    alpha = arena.take<float>(pixels), depth = arena.take<float>(pixels);
    states = arena.take<float>(pixels * PixelStates<float>::kPlanes);
    grad_splats = arena.take<Splat>(count), grad_colors = arena.take<float>(count * kColors);
    unblending = arena.take<uint8_t>(
        dispatch<Blender>(device, [&](auto on) { return on.backward_bytes(in, capacity); }));
  }
};

// It holds its arrays, so the pointers stay good while it lives.
class Training {
 public:
  // In the order of GaussianArrays.
  using Arrays = std::array<Array<float>, 6>;

  // The gradients are overwritten. `overflowed` is set if a picture's pairs pass the capacity.
  Training(const Device& device, Arrays values, Arrays gradients, Array<int64_t> most_pairs,
           Array<float> overflowed, bool antialiased, float near, float far, float blur)
      : held_{values, gradients},
        most_pairs_(most_pairs),
        overflowed_(overflowed),
        demand_{checked(most_pairs, 1, device, "most_pairs"), checked(overflowed, 1, device, "overflowed")} {
    const int count = int(values[0].shape(0)), row_size = int(values[5].size() / greater(count, 1));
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
    const BlendInputs in = blending(width, height);
    return bytes_of<Lasting>(in.grid, capacity) +
           greater(bytes_of<Listing>(device, in, capacity), bytes_of<Drawing>(device, in, capacity));
  }

  // Given Adam's step, the GPU takes the harmonics' part of it at once, in place of writing their gradient.
  void differentiate(const ssim::Photo& photo, Values viewmat, Values intrinsics, int lens, int degree,
                     Workspace workspace, int capacity, std::optional<adam::Step*> step) const {
    const Device& device = photo.device();
    const int width = photo.extent().width, height = photo.extent().height;
    ProjectInputs in = in_;
    in.cameras = cameras_of(viewmat, intrinsics, 1, width, height, lens, device);
    in.bands.end = (degree + 1) * (degree + 1);
    if (in.bands.end > kMostHarmonics || in.bands.used() > in.bands.row_size) {
      throw std::invalid_argument("harmonics: too few for the degree");
    }
    BlendInputs blend = blending(width, height);
    Arena arena(checked(workspace, workspace_bytes(device, width, height, capacity), device, "workspace"));
    const Lasting lasting(arena, blend.grid, capacity);
    blend.splats = lasting.splats, blend.colors = lasting.colors, blend.backgrounds = photo.background();
    const TileLists lists(blend.grid, lasting.lists, TileLists::size(blend.grid, capacity));
    dispatch<Projector>(device, [&](auto on) { on.forward(in, {lasting.splats, lasting.colors}); });

    Arena borrowed = arena;
    const Listing listing(borrowed, device, blend, capacity);
    dispatch<Lister>(
        device, [&](auto on) { on.list_within(blend, listing.survey, listing.sorting, lists, demand_); });

    const Drawing at(arena, device, blend, capacity);
    const size_t pixels = blend.grid.pixels();
    const Blended drawn = {at.color, at.alpha, at.depth, {at.states, pixels}};
    dispatch<Blender>(device, [&](auto on) { on.forward(blend, lists, drawn); });
    photo.compare(at.color, at.grad_color);
    const BlendGradients grad = {.color = at.grad_color,
                                 .states = {at.states, pixels},
                                 .splats = at.grad_splats,
                                 .colors = at.grad_colors};
    dispatch<Blender>(device, [&](auto on) { on.backward(blend, at.unblending, lists, grad); });
    ProjectGradients through = {.splats = at.grad_splats, .colors = at.grad_colors, .arrays = grads_};
    if (step && device.is_cuda()) through.harmonics_step = (*step)->split_off(in.arrays.harmonics);
    dispatch<Projector>(device, [&](auto on) { on.backward(in, through); });
  }

  void jostle(const Device& device, uint64_t seed, float strength) const {
    const Jostle walk = {
        means_, in_.arrays.quats, in_.arrays.scales, in_.arrays.opacities, in_.count, demand_.overflowed,
        seed,   strength};
    run_on<Jostler>(device, walk);
  }

 private:
  BlendInputs blending(int width, int height) const {
    return {.grid = {{1, in_.count, width, height}}, .channels = kColors, .sharing = 1};
  }

  template <class Float>
  GaussianArrays<Float> pointers(const Arrays& arrays, const Device& device) const {
    const size_t rows = in_.count;
    return {checked(arrays[0], rows * 3, device, "means"),
            checked(arrays[1], rows * 4, device, "quats"),
            checked(arrays[2], rows * 3, device, "scales"),
            checked(arrays[3], rows, device, "opacities"),
            checked(arrays[4], rows * kColors, device, "colors"),
            checked(arrays[5], rows * in_.bands.row_size, device, "harmonics")};
  }

  Arrays held_[2];
  Array<int64_t> most_pairs_;
  Array<float> overflowed_;
  Demand demand_;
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
      .def("differentiate", &Training::differentiate, WithoutGil())
      .def("jostle", &Training::jostle, WithoutGil());
}

}  // namespace rk::gaussians3d

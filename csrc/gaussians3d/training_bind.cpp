// The gradient of one photo's loss in one call, with no autograd and no wait for the device.
#include <nanobind/stl/array.h>

#include "gaussians3d/blend.h"
#include "gaussians3d/jostle.h"
#include "gaussians3d/project.h"
#include "ssim/bind.h"

namespace rk::gaussians3d {
namespace {

constexpr int kColors = ssim::PhotoLoss::kColors;

// The workspace. Once the lists are made, the pictures and the gradients take the place of what made them.
struct Layout {
  Splat *splats, *grad_splats;
  float *colors, *grad_colors;
  int* lists;
  uint8_t *survey, *sorting, *unblending;
  float *color, *alpha, *depth, *states, *grad_color;
  size_t bytes;

  Layout(const Device& device, const BlendInputs& in, int capacity, void* memory) {
    const size_t count = in.grid.count, pixels = in.grid.pixels();
    Arena first(memory);
    splats = first.take<Splat>(count), colors = first.take<float>(count * kColors);
    lists = first.take<int>(TileLists::size(in.grid, capacity));
    Arena then = first;
    dispatch<Lister>(device, [&](auto on) {
      survey = first.take<uint8_t>(on.survey_bytes(in));
      sorting = first.take<uint8_t>(on.scratch_bytes(in, capacity));
    });
    color = then.take<float>(pixels * kColors), grad_color = then.take<float>(pixels * kColors);
    alpha = then.take<float>(pixels), depth = then.take<float>(pixels);
    states = then.take<float>(pixels * PixelStates<float>::kPlanes);
    grad_splats = then.take<Splat>(count), grad_colors = then.take<float>(count * kColors);
    unblending = then.take<uint8_t>(
        dispatch<Blender>(device, [&](auto on) { return on.backward_bytes(in, capacity); }));
    bytes = greater(first.used(), then.used());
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
    return Layout(device, blending(width, height), capacity, nullptr).bytes;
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
    const Layout at(
        device, blend, capacity,
        checked(workspace, workspace_bytes(device, width, height, capacity), device, "workspace"));
    blend.splats = at.splats, blend.colors = at.colors, blend.backgrounds = photo.background();
    const TileLists lists(blend.grid, at.lists, TileLists::size(blend.grid, capacity));
    const size_t pixels = blend.grid.pixels();

    dispatch<Projector>(device, [&](auto on) { on.forward(in, {at.splats, at.colors}); });
    dispatch<Lister>(device, [&](auto on) { on.list_within(blend, at.survey, at.sorting, lists, demand_); });
    dispatch<Blender>(device, [&](auto on) {
      on.forward(blend, lists, {at.color, at.alpha, at.depth, {at.states, pixels}});
    });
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

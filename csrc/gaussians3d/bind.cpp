#include "core/bind.h"

#include <nanobind/stl/pair.h>

#include "gaussians3d/bind.h"
#include "gaussians3d/project.h"
#include "gaussians3d/rasterize.h"

namespace rk::gaussians3d {
namespace {

// One call of projection. It holds its arrays, so the pointers stay good while it lives.
class Project {
 public:
  // `degree` is negative if there are no harmonics. With `bases`, their rows lack the constant one.
  Project(const Device& device, Values means, MaybeValues quats, Values scales, Values opacities,
          MaybeValues bases, MaybeValues harmonics, Values viewmats, Values intrinsics, int scenes, int views,
          int count, int row_size, int width, int height, int lens, int degree, bool antialiased, float near,
          float far, float blur, float radius_clip, bool with_extras)
      : device_(device),
        with_extras_(with_extras),
        held_{means, quats, scales, opacities, bases, harmonics, viewmats, intrinsics} {
    const Bands bands =
        degree < 0 ? Bands{} : Bands{bases.has_value(), (degree + 1) * (degree + 1), row_size};
    if (bands.end > kMostHarmonics || bands.used() > row_size || (degree >= 0 && !harmonics)) {
      throw std::invalid_argument("harmonics: too few for the degree");
    }
    in_ = {.cameras = cameras_of(viewmats, intrinsics, size_t(scenes) * views, width, height, lens, device),
           .scenes = scenes,
           .views = views,
           .count = count,
           .shaded = degree >= 0,
           .bands = bands,
           .antialiased = antialiased,
           .near = near,
           .far = far,
           .blur = blur,
           .radius_clip = radius_clip};
    in_.arrays = arrays<const float>(means, quats, scales, opacities, bases, harmonics);
  }

  void forward(Array<float> splats, MaybeResults colors, MaybeResults centres, Maybe<int> radii,
               MaybeResults conics) const {
    Projected out = {splats_of(splats, items(), device_)};
    if (in_.shaded) out.colors = checked(colors.value(), items() * 3, device_, "colors");
    if (with_extras_) {
      out.centres = checked(centres.value(), items() * 2, device_, "centres");
      out.radii = checked(radii.value(), items() * 2, device_, "radii");
      out.conics = checked(conics.value(), items() * 3, device_, "conics");
    }
    dispatch<Projector>(device_, [&](auto on) { on.forward(in_, out); });
  }

  int camera_parts() const {
    return dispatch<Projector>(device_, [&](auto on) { return on.camera_parts(in_); });
  }

  void backward(Values grad_splats, MaybeValues grad_colors, MaybeValues grad_centres, MaybeResults means,
                MaybeResults quats, MaybeResults scales, MaybeResults opacities, MaybeResults bases,
                MaybeResults harmonics, MaybeResults cameras) const {
    const ProjectGradients grad = {
        splats_of(grad_splats, items(), device_), checked(grad_colors, items() * 3, device_, "grad_colors"),
        checked(grad_centres, items() * 2, device_, "grad_centres"),
        arrays<float>(means, quats, scales, opacities, bases, harmonics),
        checked(cameras, size_t(in_.pictures()) * camera_parts() * Camera<float>::kSize, device_, "cameras")};
    dispatch<Projector>(device_, [&](auto on) { on.backward(in_, grad); });
  }

 private:
  size_t items() const { return size_t(in_.pictures()) * in_.count; }

  template <class Float>
  GaussianArrays<Float> arrays(const Maybe<Float>& means, const Maybe<Float>& quats,
                               const Maybe<Float>& scales, const Maybe<Float>& opacities,
                               const Maybe<Float>& bases, const Maybe<Float>& harmonics) const {
    const size_t rows = size_t(in_.scenes) * in_.count;
    return {checked(means, rows * 3, device_, "means"),
            checked(quats, rows * 4, device_, "quats"),
            checked(scales, rows * (held_[1] ? 3 : 6), device_, "scales"),
            checked(opacities, rows, device_, "opacities"),
            checked(bases, rows * 3, device_, "bases"),
            checked(harmonics, rows * in_.bands.row_size, device_, "harmonics")};
  }

  Device device_;
  bool with_extras_;
  MaybeValues held_[8];
  ProjectInputs in_;
};

// One call of blending, which holds its arrays likewise.
class Blend {
 public:
  Blend(const Device& device, Values splats, Values colors, MaybeValues backgrounds, MaybeValues limits,
        int pictures, int sharing, int count, int channels, int width, int height, bool raw_colors)
      : device_(device), held_{splats, colors, backgrounds, limits} {
    const size_t items = size_t(pictures) * count;
    in_ = {{{pictures, count, width, height}},
           splats_of(splats, items, device),
           checked(colors, items / sharing * channels, device, "colors"),
           checked(backgrounds, size_t(pictures) * channels, device, "backgrounds"),
           checked(limits, size_t(pictures) * width * height, device, "limits"),
           channels,
           sharing,
           raw_colors};
  }

  size_t survey_bytes() const {
    return dispatch<Lister>(device_, [&](auto on) { return on.survey_bytes(in_); });
  }

  // Returns the number of pairs.
  int64_t survey(Workspace workspace) const {
    void* work = checked(workspace, survey_bytes(), device_, "workspace");
    return dispatch<Lister>(device_, [&](auto on) { return on.survey(in_, work); });
  }

  // The size of the lists, and the bytes of the scratch that makes them.
  std::pair<size_t, size_t> list_sizes(int pairs) const {
    return {TileLists::size(in_.grid, pairs), scratch_bytes(pairs)};
  }

  void list(Workspace workspace, Workspace scratch, Array<int> memory) const {
    const TileLists lists = lists_in(memory);
    void* work = checked(workspace, survey_bytes(), device_, "workspace");
    void* spare = checked(scratch, scratch_bytes(lists.capacity), device_, "scratch");
    dispatch<Lister>(device_, [&](auto on) { on.list(in_, work, spare, lists); });
  }

  // In place of `survey` and `list`.
  void list_within(Workspace workspace, Workspace scratch, Array<int> memory,
                   Array<int64_t> most_pairs) const {
    const TileLists lists = lists_in(memory);
    const Demand demand = {checked(most_pairs, 1, device_, "most_pairs")};
    void* work = checked(workspace, survey_bytes(), device_, "workspace");
    void* spare = checked(scratch, scratch_bytes(lists.capacity), device_, "scratch");
    dispatch<Lister>(device_, [&](auto on) { on.list_within(in_, work, spare, lists, demand); });
  }

  void forward(Array<int> memory, Array<float> color, Array<float> alpha, Array<float> depth,
               Array<float> states) const {
    const size_t pixels = in_.grid.pixels();
    const TileLists lists = lists_in(memory);
    const Blended out = {checked(color, pixels * in_.channels, device_, "color"),
                         checked(alpha, pixels, device_, "alpha"), checked(depth, pixels, device_, "depth"),
                         states_in(states)};
    dispatch<Blender>(device_, [&](auto on) { on.forward(in_, lists, out); });
  }

  size_t backward_bytes(Array<int> memory) const {
    return dispatch<Blender>(device_,
                             [&](auto on) { return on.backward_bytes(in_, lists_in(memory).capacity); });
  }

  void backward(std::optional<Workspace> scratch, MaybeValues color, MaybeValues alpha, MaybeValues depth,
                Values states, Array<int> memory, Array<float> splats, MaybeResults colors,
                MaybeResults pulls) const {
    const size_t pixels = in_.grid.pixels(), items = in_.grid.items();
    const TileLists lists = lists_in(memory);
    const BlendGradients grad = {checked(color, pixels * in_.channels, device_, "grad_color"),
                                 checked(alpha, pixels, device_, "grad_alpha"),
                                 checked(depth, pixels, device_, "grad_depth"),
                                 states_in(states),
                                 splats_of(splats, items, device_),
                                 checked(colors, items / in_.sharing * in_.channels, device_, "grad_colors"),
                                 checked(pulls, items * 2, device_, "pulls")};
    void* spare = scratch_of(scratch, backward_bytes(memory), device_);
    dispatch<Blender>(device_, [&](auto on) { on.backward(in_, spare, lists, grad); });
  }

 private:
  size_t scratch_bytes(int pairs) const {
    return dispatch<Lister>(device_, [&](auto on) { return on.scratch_bytes(in_, pairs); });
  }

  TileLists lists_in(const Array<int>& memory) const {
    return {in_.grid, checked(memory, TileLists::size(in_.grid, 0), device_, "lists"), memory.size()};
  }

  template <class Float>
  PixelStates<Float> states_in(const Array<Float>& planes) const {
    return {checked(planes, in_.grid.pixels() * PixelStates<Float>::kPlanes, device_, "states"),
            in_.grid.pixels()};
  }

  Device device_;
  MaybeValues held_[4];
  BlendInputs in_;
};

}  // namespace

void bind_training(nb::module_ module);

void bind(nb::module_ module) {
  module.attr("splat_size") = kSplatSize;
  module.attr("depth_column") = offsetof(Splat, depth) / sizeof(float);
  module.attr("opacity_column") = offsetof(Splat, opacity) / sizeof(float);
  module.attr("state_planes") = PixelStates<float>::kPlanes;
  nb::class_<Project>(module, "Project")
      .def(nb::init<const Device&, Values, MaybeValues, Values, Values, MaybeValues, MaybeValues, Values,
                    Values, int, int, int, int, int, int, int, int, bool, float, float, float, float, bool>())
      .def("forward", &Project::forward, WithoutGil())
      .def("camera_parts", &Project::camera_parts)
      .def("backward", &Project::backward, WithoutGil());
  nb::class_<Blend>(module, "Blend")
      .def(nb::init<const Device&, Values, Values, MaybeValues, MaybeValues, int, int, int, int, int, int,
                    bool>())
      .def("survey_bytes", &Blend::survey_bytes)
      .def("survey", &Blend::survey, WithoutGil())
      .def("list_sizes", &Blend::list_sizes)
      .def("list", &Blend::list, WithoutGil())
      .def("list_within", &Blend::list_within, WithoutGil())
      .def("forward", &Blend::forward, WithoutGil())
      .def("backward_bytes", &Blend::backward_bytes)
      .def("backward", &Blend::backward, WithoutGil());

  bind_training(module);
}

}  // namespace rk::gaussians3d

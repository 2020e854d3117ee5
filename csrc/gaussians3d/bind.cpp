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
  Project(const Device& device, FloatInput means, OptionalInput quats, FloatInput scales,
          FloatInput opacities, OptionalInput bases, OptionalInput harmonics, FloatInput viewmats,
          FloatInput intrinsics, int scenes, int views, int count, int row_size, int width, int height,
          int camera_model, int degree, bool antialiased, float near, float far, float blur,
          float radius_clip, bool with_extras)
      : device_(device),
        with_extras_(with_extras),
        held_{means, quats, scales, opacities, bases, harmonics, viewmats, intrinsics} {
    const Bands bands =
        degree < 0 ? Bands{} : Bands{bases.has_value(), (degree + 1) * (degree + 1), row_size};
    if (bands.end > kMaxHarmonics || bands.used() > row_size || (degree >= 0 && !harmonics)) {
      throw std::invalid_argument("harmonics: too few for the degree");
    }
    in_ = {.cameras = checked_cameras(viewmats, intrinsics, size_t(scenes) * views, width, height,
                                      camera_model, device),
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

  void forward(Array<float> splats, OptionalOutput colors, OptionalOutput centers, OptionalArray<int> radii,
               OptionalOutput conics) const {
    Projected out = {checked_splats(splats, primitives(), device_)};
    if (in_.shaded) out.colors = checked_data(colors.value(), primitives() * 3, device_, "colors");
    if (with_extras_) {
      out.centers = checked_data(centers.value(), primitives() * 2, device_, "centres");
      out.radii = checked_data(radii.value(), primitives() * 2, device_, "radii");
      out.conics = checked_data(conics.value(), primitives() * 3, device_, "conics");
    }
    dispatch<Projector>(device_, [&](auto backend) { backend.forward(in_, out); });
  }

  int camera_parts() const {
    return dispatch<Projector>(device_, [&](auto backend) { return backend.camera_parts(in_); });
  }

  void backward(FloatInput grad_splats, OptionalInput grad_colors, OptionalInput grad_centers,
                OptionalOutput means, OptionalOutput quats, OptionalOutput scales, OptionalOutput opacities,
                OptionalOutput bases, OptionalOutput harmonics, OptionalOutput cameras) const {
    const ProjectGradients grad = {
        checked_splats(grad_splats, primitives(), device_),
        checked_data(grad_colors, primitives() * 3, device_, "grad_colors"),
        checked_data(grad_centers, primitives() * 2, device_, "grad_centres"),
        arrays<float>(means, quats, scales, opacities, bases, harmonics),
        checked_data(cameras, size_t(in_.images()) * camera_parts() * Camera<float>::kSize, device_,
                     "cameras")};
    dispatch<Projector>(device_, [&](auto backend) { backend.backward(in_, grad); });
  }

 private:
  size_t primitives() const { return size_t(in_.images()) * in_.count; }

  template <class Float>
  GaussianArrays<Float> arrays(const OptionalArray<Float>& means, const OptionalArray<Float>& quats,
                               const OptionalArray<Float>& scales, const OptionalArray<Float>& opacities,
                               const OptionalArray<Float>& bases,
                               const OptionalArray<Float>& harmonics) const {
    const size_t rows = size_t(in_.scenes) * in_.count;
    return {checked_data(means, rows * 3, device_, "means"),
            checked_data(quats, rows * 4, device_, "quats"),
            checked_data(scales, rows * (held_[1] ? 3 : 6), device_, "scales"),
            checked_data(opacities, rows, device_, "opacities"),
            checked_data(bases, rows * 3, device_, "bases"),
            checked_data(harmonics, rows * in_.bands.row_size, device_, "harmonics")};
  }

  Device device_;
  bool with_extras_;
  OptionalInput held_[8];
  ProjectInputs in_;
};

// One call of blending, which holds its arrays likewise.
class Blend {
 public:
  Blend(const Device& device, FloatInput splats, FloatInput colors, OptionalInput backgrounds,
        OptionalInput limits, int images, int sharing, int count, int channels, int width, int height,
        bool raw_colors)
      : device_(device), held_{splats, colors, backgrounds, limits} {
    const size_t items = size_t(images) * count;
    in_ = {{{images, count, width, height}},
           checked_splats(splats, items, device),
           checked_data(colors, items / sharing * channels, device, "colors"),
           checked_data(backgrounds, size_t(images) * channels, device, "backgrounds"),
           checked_data(limits, size_t(images) * width * height, device, "limits"),
           channels,
           sharing,
           raw_colors};
  }

  size_t count_bytes() const {
    return dispatch<TileBinner>(device_, [&](auto backend) { return backend.count_bytes(in_); });
  }

  // Returns the number of pairs.
  int64_t count_intersections(Workspace workspace) const {
    void* work = checked_data(workspace, count_bytes(), device_, "workspace");
    return dispatch<TileBinner>(device_,
                                [&](auto backend) { return backend.count_intersections(in_, work); });
  }

  // The size of the lists, and the bytes of the scratch that makes them.
  std::pair<size_t, size_t> list_sizes(int num_isects) const {
    return {TileLists::size(in_.grid, num_isects), scratch_bytes(num_isects)};
  }

  void bin(Workspace workspace, Workspace scratch, Array<int> memory) const {
    const TileLists lists = lists_in(memory);
    void* work = checked_data(workspace, count_bytes(), device_, "workspace");
    void* spare = checked_data(scratch, scratch_bytes(lists.capacity), device_, "scratch");
    dispatch<TileBinner>(device_, [&](auto backend) { backend.bin(in_, work, spare, lists); });
  }

  // In place of `count_intersections` and `bin`.
  void bin_with_capacity(Workspace workspace, Workspace scratch, Array<int> memory,
                         Array<int64_t> max_isects) const {
    const TileLists lists = lists_in(memory);
    const OverflowStatus overflow = {checked_data(max_isects, 1, device_, "most_pairs")};
    void* work = checked_data(workspace, count_bytes(), device_, "workspace");
    void* spare = checked_data(scratch, scratch_bytes(lists.capacity), device_, "scratch");
    dispatch<TileBinner>(device_,
                         [&](auto backend) { backend.bin_with_capacity(in_, work, spare, lists, overflow); });
  }

  void forward(Array<int> memory, Array<float> color, Array<float> alpha, Array<float> depth,
               Array<float> states) const {
    const size_t pixels = in_.grid.pixels();
    const TileLists lists = lists_in(memory);
    const RasterizeOutputs out = {checked_data(color, pixels * in_.channels, device_, "color"),
                                  checked_data(alpha, pixels, device_, "alpha"),
                                  checked_data(depth, pixels, device_, "depth"), states_in(states)};
    dispatch<Rasterizer>(device_, [&](auto backend) { backend.forward(in_, lists, out); });
  }

  size_t backward_bytes(Array<int> memory) const {
    return dispatch<Rasterizer>(
        device_, [&](auto backend) { return backend.backward_bytes(in_, lists_in(memory).capacity); });
  }

  void backward(std::optional<Workspace> scratch, OptionalInput color, OptionalInput alpha,
                OptionalInput depth, FloatInput states, Array<int> memory, Array<float> splats,
                OptionalOutput colors, OptionalOutput pulls) const {
    const size_t pixels = in_.grid.pixels(), items = in_.grid.primitives();
    const TileLists lists = lists_in(memory);
    const RasterizeGradients grad = {
        checked_data(color, pixels * in_.channels, device_, "grad_color"),
        checked_data(alpha, pixels, device_, "grad_alpha"),
        checked_data(depth, pixels, device_, "grad_depth"),
        states_in(states),
        checked_splats(splats, items, device_),
        checked_data(colors, items / in_.sharing * in_.channels, device_, "grad_colors"),
        checked_data(pulls, items * 2, device_, "pulls")};
    void* spare = checked_scratch(scratch, backward_bytes(memory), device_);
    dispatch<Rasterizer>(device_, [&](auto backend) { backend.backward(in_, spare, lists, grad); });
  }

 private:
  size_t scratch_bytes(int num_isects) const {
    return dispatch<TileBinner>(device_,
                                [&](auto backend) { return backend.scratch_bytes(in_, num_isects); });
  }

  TileLists lists_in(const Array<int>& memory) const {
    return {in_.grid, checked_data(memory, TileLists::size(in_.grid, 0), device_, "lists"), memory.size()};
  }

  template <class Float>
  PixelStates<Float> states_in(const Array<Float>& planes) const {
    return {checked_data(planes, in_.grid.pixels() * PixelStates<Float>::kPlanes, device_, "states"),
            in_.grid.pixels()};
  }

  Device device_;
  OptionalInput held_[4];
  RasterizeInputs in_;
};

}  // namespace

void bind_training(nb::module_ module);

void bind(nb::module_ module) {
  module.attr("splat_size") = kSplatSize;
  module.attr("depth_column") = offsetof(Splat, depth) / sizeof(float);
  module.attr("opacity_column") = offsetof(Splat, opacity) / sizeof(float);
  module.attr("state_planes") = PixelStates<float>::kPlanes;
  nb::class_<Project>(module, "Project")
      .def(nb::init<const Device&, FloatInput, OptionalInput, FloatInput, FloatInput, OptionalInput,
                    OptionalInput, FloatInput, FloatInput, int, int, int, int, int, int, int, int, bool,
                    float, float, float, float, bool>())
      .def("forward", &Project::forward, ReleaseGil())
      .def("camera_parts", &Project::camera_parts)
      .def("backward", &Project::backward, ReleaseGil());
  nb::class_<Blend>(module, "Blend")
      .def(nb::init<const Device&, FloatInput, FloatInput, OptionalInput, OptionalInput, int, int, int, int,
                    int, int, bool>())
      .def("survey_bytes", &Blend::count_bytes)
      .def("survey", &Blend::count_intersections, ReleaseGil())
      .def("list_sizes", &Blend::list_sizes)
      .def("list", &Blend::bin, ReleaseGil())
      .def("list_within", &Blend::bin_with_capacity, ReleaseGil())
      .def("forward", &Blend::forward, ReleaseGil())
      .def("backward_bytes", &Blend::backward_bytes)
      .def("backward", &Blend::backward, ReleaseGil());

  bind_training(module);
}

}  // namespace rk::gaussians3d

// Python bindings of the 3D Gaussian op: projection, tile binning and rasterisation.
#include "core/bind.h"

#include <nanobind/stl/pair.h>

#include "core/half_bind.h"
#include "gaussians3d/bind.h"
#include "gaussians3d/project.h"
#include "gaussians3d/rasterize.h"

namespace rk::gaussians3d {
namespace {

using namespace nb::literals;

// One call of projection. It keeps its arrays alive, so the pointers stay valid.
class ProjectorBinding {
 public:
  // `sh_degree` is negative if there is no SH. With `base_colors`, the rows of `sh` lack the DC coefficient.
  ProjectorBinding(const Device& device, FloatInput means, OptionalInput quats, FloatInput scales,
                   FloatInput opacities, OptionalInput base_colors, std::optional<StoredInput> sh,
                   FloatInput viewmats, FloatInput intrinsics, int scenes, int views, int count,
                   int sh_row_size, int width, int height, int camera_model, int sh_degree, bool antialiased,
                   float near, float far, float blur, float radius_clip, bool with_extras)
      : device_(device),
        with_extras_(with_extras),
        keep_alive_{means, quats, scales, opacities, base_colors, viewmats, intrinsics},
        sh_(sh) {
    const ShLayout sh_layout =
        sh_degree < 0 ? ShLayout{}
                      : ShLayout{base_colors.has_value(), (sh_degree + 1) * (sh_degree + 1), sh_row_size};
    if (sh_layout.end > kMaxShCoeffs || sh_layout.used() > sh_row_size || (sh_degree >= 0 && !sh)) {
      throw std::invalid_argument("sh: too few coefficients for the degree");
    }
    in_ = {.cameras = checked_cameras(viewmats, intrinsics, size_t(scenes) * views, width, height,
                                      camera_model, device),
           .scenes = scenes,
           .views = views,
           .count = count,
           .has_sh = sh_degree >= 0,
           .sh_layout = sh_layout,
           .sh_type = sh ? storage_type(*sh, "sh") : StorageType::kFloat32,
           .antialiased = antialiased,
           .near = near,
           .far = far,
           .blur = blur,
           .radius_clip = radius_clip};
    in_.arrays = arrays<const float>(means, quats, scales, opacities, base_colors, {});
    in_.arrays.sh = static_cast<const float*>(
        checked_data(sh, size_t(scenes) * count * sh_layout.row_size, device, "sh"));
  }

  size_t binning_bytes() const {
    return dispatch<TileBinner>(device_, [&](auto backend) { return backend.count_bytes({in_.grid()}); });
  }

  void forward(Array<float> splats, OptionalOutput colors, OptionalOutput means2d, OptionalArray<int> radii,
               OptionalOutput conics, std::optional<Workspace> binning, bool skips_culled) const {
    ProjectOutputs out = {.splats = checked_splats(splats, primitives(), device_),
                          .binning_workspace = checked_data(binning, binning_bytes(), device_, "binning"),
                          .skips_culled = binning && skips_culled};
    if (in_.has_sh) out.colors = checked_data(colors.value(), primitives() * 3, device_, "colors");
    if (with_extras_) {
      out.means2d = checked_data(means2d.value(), primitives() * 2, device_, "means2d");
      out.radii = checked_data(radii.value(), primitives() * 2, device_, "radii");
      out.conics = checked_data(conics.value(), primitives() * 3, device_, "conics");
    }
    dispatch<Projector>(device_, [&](auto backend) { backend.forward(in_, out); });
  }

  int num_camera_partials() const {
    return dispatch<Projector>(device_, [&](auto backend) { return backend.num_camera_partials(in_); });
  }

  void backward(FloatInput grad_splats, OptionalInput grad_colors, OptionalInput grad_means2d,
                OptionalOutput grad_means, OptionalOutput grad_quats, OptionalOutput grad_scales,
                OptionalOutput grad_opacities, OptionalOutput grad_base_colors, OptionalOutput grad_sh,
                OptionalOutput grad_cameras) const {
    const ProjectGradients grad = {
        checked_splats(grad_splats, primitives(), device_),
        checked_data(grad_colors, primitives() * 3, device_, "grad_colors"),
        checked_data(grad_means2d, primitives() * 2, device_, "grad_means2d"),
        arrays<float>(grad_means, grad_quats, grad_scales, grad_opacities, grad_base_colors, grad_sh),
        checked_data(grad_cameras, size_t(in_.images()) * num_camera_partials() * Camera<float>::kSize,
                     device_, "grad_cameras")};
    dispatch<Projector>(device_, [&](auto backend) { backend.backward(in_, grad); });
  }

 private:
  size_t primitives() const { return size_t(in_.images()) * in_.count; }

  template <class Float>
  GaussianArrays<Float> arrays(const OptionalArray<Float>& means, const OptionalArray<Float>& quats,
                               const OptionalArray<Float>& scales, const OptionalArray<Float>& opacities,
                               const OptionalArray<Float>& base_colors,
                               const OptionalArray<Float>& sh) const {
    const size_t rows = size_t(in_.scenes) * in_.count;
    return {checked_data(means, rows * 3, device_, "means"),
            checked_data(quats, rows * 4, device_, "quats"),
            checked_data(scales, rows * (keep_alive_[1] ? 3 : 6), device_, "scales"),
            checked_data(opacities, rows, device_, "opacities"),
            checked_data(base_colors, rows * 3, device_, "base_colors"),
            checked_data(sh, rows * in_.sh_layout.row_size, device_, "sh")};
  }

  Device device_;
  bool with_extras_;
  OptionalInput keep_alive_[7];
  std::optional<StoredInput> sh_;
  ProjectInputs in_;
};

// One call of tile binning and rasterisation. It keeps its arrays alive, so the pointers stay valid.
class RasterizerBinding {
 public:
  RasterizerBinding(const Device& device, FloatInput splats, FloatInput colors, OptionalInput backgrounds,
                    OptionalInput depth_limits, int images, int images_per_color_set, int count, int channels,
                    int width, int height, bool raw_colors, bool has_depth_keys)
      : device_(device), keep_alive_{splats, colors, backgrounds, depth_limits} {
    const size_t num_primitives = size_t(images) * count;
    in_ = {{{images, count, width, height}},
           checked_splats(splats, num_primitives, device),
           checked_data(colors, num_primitives / images_per_color_set * channels, device, "colors"),
           checked_data(backgrounds, size_t(images) * channels, device, "backgrounds"),
           checked_data(depth_limits, size_t(images) * width * height, device, "depth_limits"),
           channels,
           images_per_color_set,
           raw_colors,
           has_depth_keys};
  }

  size_t count_bytes() const {
    return dispatch<TileBinner>(device_, [&](auto backend) { return backend.count_bytes(in_); });
  }

  int64_t count_intersections(Workspace workspace) const {
    void* workspace_data = checked_data(workspace, count_bytes(), device_, "workspace");
    return dispatch<TileBinner>(
        device_, [&](auto backend) { return backend.count_intersections(in_, workspace_data); });
  }

  std::pair<size_t, size_t> bin_sizes(int num_isects) const {
    return {TileLists::size(in_.grid, num_isects), scratch_bytes(num_isects)};
  }

  void bin(Workspace workspace, Workspace scratch, Array<int> list_memory) const {
    const TileLists lists = checked_lists(list_memory);
    void* workspace_data = checked_data(workspace, count_bytes(), device_, "workspace");
    void* scratch_data = checked_data(scratch, scratch_bytes(lists.capacity), device_, "scratch");
    dispatch<TileBinner>(device_,
                         [&](auto backend) { backend.bin(in_, workspace_data, scratch_data, lists); });
  }

  void bin_with_capacity(Workspace workspace, Workspace scratch, Array<int> list_memory,
                         Array<int64_t> max_isects) const {
    const TileLists lists = checked_lists(list_memory);
    const OverflowStatus overflow = {checked_data(max_isects, 1, device_, "max_isects")};
    void* workspace_data = checked_data(workspace, count_bytes(), device_, "workspace");
    void* scratch_data = checked_data(scratch, scratch_bytes(lists.capacity), device_, "scratch");
    dispatch<TileBinner>(device_, [&](auto backend) {
      backend.bin_with_capacity(in_, workspace_data, scratch_data, lists, overflow);
    });
  }

  size_t segment_bytes() const { return arena_bytes<SegmentPool>(device_, in_.grid, in_.channels); }

  void forward(Array<int> list_memory, Array<float> color, Array<float> alpha, OptionalOutput depth,
               Array<float> states, std::optional<Workspace> segments) const {
    const size_t pixels = in_.grid.pixels();
    const TileLists lists = checked_lists(list_memory);
    const RasterizeOutputs out = {checked_data(color, pixels * in_.channels, device_, "color"),
                                  checked_data(alpha, pixels, device_, "alpha"),
                                  checked_data(depth, pixels, device_, "depth"), checked_states(states)};
    dispatch<Rasterizer>(device_, [&](auto backend) { backend.forward(with_pool(segments), lists, out); });
  }

  size_t backward_bytes(Array<int> list_memory) const {
    return dispatch<Rasterizer>(device_, [&](auto backend) {
      return backend.backward_bytes(in_, checked_lists(list_memory).capacity);
    });
  }

  void backward(std::optional<Workspace> scratch, OptionalInput grad_color, OptionalInput grad_alpha,
                OptionalInput grad_depth, FloatInput states, std::optional<Workspace> segments,
                Array<int> list_memory, Array<float> grad_splats, OptionalOutput grad_colors,
                OptionalOutput absgrad) const {
    const size_t pixels = in_.grid.pixels(), num_primitives = in_.grid.primitives();
    const TileLists lists = checked_lists(list_memory);
    const RasterizeGradients grad = {
        checked_data(grad_color, pixels * in_.channels, device_, "grad_color"),
        checked_data(grad_alpha, pixels, device_, "grad_alpha"),
        checked_data(grad_depth, pixels, device_, "grad_depth"),
        checked_states(states),
        checked_splats(grad_splats, num_primitives, device_),
        checked_data(grad_colors, num_primitives / in_.images_per_color_set * in_.channels, device_,
                     "grad_colors"),
        checked_data(absgrad, num_primitives * 2, device_, "absgrad")};
    void* scratch_data = checked_scratch(scratch, backward_bytes(list_memory), device_);
    dispatch<Rasterizer>(
        device_, [&](auto backend) { backend.backward(with_pool(segments), scratch_data, lists, grad); });
  }

 private:
  RasterizeInputs with_pool(const std::optional<Workspace>& segments) const {
    RasterizeInputs in = in_;
    if (!segments) return in;
    Arena arena(checked_data(*segments, segment_bytes(), device_, "segments"));
    in.pool = SegmentPool(arena, device_, in.grid, in.channels);
    return in;
  }

  size_t scratch_bytes(int num_isects) const {
    return dispatch<TileBinner>(device_,
                                [&](auto backend) { return backend.scratch_bytes(in_, num_isects); });
  }

  TileLists checked_lists(const Array<int>& list_memory) const {
    return {in_.grid, checked_data(list_memory, TileLists::size(in_.grid, 0), device_, "lists"),
            list_memory.size()};
  }

  template <class Float>
  PixelStates<Float> checked_states(const Array<Float>& planes) const {
    return {checked_data(planes, in_.grid.pixels() * PixelStates<Float>::kPlanes, device_, "states"),
            in_.grid.pixels()};
  }

  Device device_;
  OptionalInput keep_alive_[4];
  RasterizeInputs in_;
};

}  // namespace

void bind_training(nb::module_ module);
void bind_standalone(nb::module_ module);

void bind(nb::module_ module) {
  module.attr("splat_size") = kSplatSize;
  module.attr("depth_column") = offsetof(Splat, depth) / sizeof(float);
  module.attr("opacity_column") = offsetof(Splat, opacity) / sizeof(float);
  module.attr("state_planes") = PixelStates<float>::kPlanes;
  nb::class_<ProjectorBinding>(
      module, "Projector",
      "Projects 3D Gaussians to splats and evaluates their SH, for `scenes * views` images.")
      .def(nb::init<const Device&, FloatInput, OptionalInput, FloatInput, FloatInput, OptionalInput,
                    std::optional<StoredInput>, FloatInput, FloatInput, int, int, int, int, int, int, int,
                    int, bool, float, float, float, float, bool>(),
           "device"_a, "means"_a, "quats"_a.none(), "scales"_a, "opacities"_a, "base_colors"_a.none(),
           "sh"_a.none(), "viewmats"_a, "intrinsics"_a, "scenes"_a, "views"_a, "count"_a, "sh_row_size"_a,
           "width"_a, "height"_a, "camera_model"_a, "sh_degree"_a, "antialiased"_a, "near"_a, "far"_a,
           "blur"_a, "radius_clip"_a, "with_extras"_a,
           "The Gaussians' arrays are (scenes, count, ...). Without `quats`, `scales` holds the covariances' "
           "upper triangles. `sh` may be 16-bit. `blur` is in square pixels.")
      .def("binning_bytes", &ProjectorBinding::binning_bytes,
           "Returns the bytes of `binning`: the same as a rasteriser's `count_bytes`.")
      .def("forward", &ProjectorBinding::forward, "splats"_a, "colors"_a.none(), "means2d"_a.none(),
           "radii"_a.none(), "conics"_a.none(), "binning"_a.none(), "skips_culled"_a, ReleaseGil(),
           "Writes `splats` (images, count, splat_size), `colors` if there is SH, and the rest if "
           "`with_extras`. On CUDA, `binning` gets the depth keys, and culled splats may then be skipped.")
      .def("num_camera_partials", &ProjectorBinding::num_camera_partials,
           "Returns the number of partial sums of each camera's gradient.")
      .def("backward", &ProjectorBinding::backward, "grad_splats"_a, "grad_colors"_a.none(),
           "grad_means2d"_a.none(), "grad_means"_a.none(), "grad_quats"_a.none(), "grad_scales"_a.none(),
           "grad_opacities"_a.none(), "grad_base_colors"_a.none(), "grad_sh"_a.none(),
           "grad_cameras"_a.none(), ReleaseGil(),
           "Reads the first three gradients and writes those of the rest that are given. `grad_cameras` is "
           "(images, partials, 25), zero on entry.");
  nb::class_<RasterizerBinding>(module, "Rasterizer",
                                "Bins splats into tiles and alpha-composites them, front to back.")
      .def(nb::init<const Device&, FloatInput, FloatInput, OptionalInput, OptionalInput, int, int, int, int,
                    int, int, bool, bool>(),
           "device"_a, "splats"_a, "colors"_a, "backgrounds"_a.none(), "depth_limits"_a.none(), "images"_a,
           "images_per_color_set"_a, "count"_a, "channels"_a, "width"_a, "height"_a, "raw_colors"_a,
           "has_depth_keys"_a,
           "`splats` is (images, count, splat_size), and `colors` (images / images_per_color_set, count, "
           "channels). `raw_colors` culls splats whose colours are not finite. `has_depth_keys` says that "
           "the workspace is a projector's `binning`.")
      .def("count_bytes", &RasterizerBinding::count_bytes,
           "Returns the bytes of the workspace of `count_intersections` and the binning.")
      .def("count_intersections", &RasterizerBinding::count_intersections, "workspace"_a, ReleaseGil(),
           "Sorts the splats by depth and returns the capacity that the tile lists need. Waits for the "
           "device.")
      .def("bin_sizes", &RasterizerBinding::bin_sizes, "num_isects"_a,
           "Returns the int32 length of the tile lists, and the bytes of the binning's scratch.")
      .def("bin", &RasterizerBinding::bin, "workspace"_a, "scratch"_a, "lists"_a, ReleaseGil(),
           "Writes the tile lists, from the workspace that `count_intersections` filled.")
      .def("bin_with_capacity", &RasterizerBinding::bin_with_capacity, "workspace"_a, "scratch"_a, "lists"_a,
           "max_isects"_a, ReleaseGil(),
           "Counts and bins without waiting for the device. Raises `max_isects` to the capacity needed, and "
           "leaves the lists empty if they are too small.")
      .def("segment_bytes", &RasterizerBinding::segment_bytes,
           "Returns the bytes of `segments`, which may be 0. With them, `backward` splits long lists.")
      .def("forward", &RasterizerBinding::forward, "lists"_a, "color"_a, "alpha"_a, "depth"_a.none(),
           "states"_a, "segments"_a.none(), ReleaseGil(),
           "Writes `color` (images, height, width, channels), `alpha`, `depth`, and the `state_planes` "
           "planes of `states` for `backward`.")
      .def("backward_bytes", &RasterizerBinding::backward_bytes, "lists"_a,
           "Returns the bytes of the scratch of `backward`, which may be 0.")
      .def("backward", &RasterizerBinding::backward, "scratch"_a.none(), "grad_color"_a.none(),
           "grad_alpha"_a.none(), "grad_depth"_a.none(), "states"_a, "segments"_a.none(), "lists"_a,
           "grad_splats"_a, "grad_colors"_a.none(), "absgrad"_a.none(), ReleaseGil(),
           "Writes the gradients of the splats and their colours, and `absgrad` (images, count, 2).");

  bind_training(module);
  bind_standalone(module);
}

}  // namespace rk::gaussians3d

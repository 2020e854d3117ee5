// Python bindings of the MVP ray marcher.
#include "core/bind.h"

#include <nanobind/stl/pair.h>

#include "gaussians3d/bind.h"
#include "mvp/op.h"

namespace rk::mvp {
namespace {

constexpr int kLayoutSize = sizeof(PrimitiveLayout) / sizeof(int);

// One call of the MVP op. It holds its arrays, so the pointers stay valid while it lives.
class RayMarcher {
 public:
  RayMarcher(const Device& device, FloatInput positions, FloatInput rotations, FloatInput inverse_scales,
             FloatInput templates, OptionalInput warps, OptionalInput origins, OptionalInput directions,
             OptionalInput spans, OptionalInput viewmats, OptionalInput intrinsics,
             OptionalInput depth_limits, OptionalArray<const int> layouts, OptionalInput splats,
             OptionalInput splat_colors, OptionalArray<int> tile_lists, int scenes, int count, int images,
             int width, int height, int camera_model, float step_size, float fade_scale, float fade_exponent,
             float volume_radius, float near, float far, bool for_backward)
      : device_(device),
        arrays_{positions, rotations, inverse_scales, templates,    warps,  origins,     directions,
                spans,     viewmats,  intrinsics,     depth_limits, splats, splat_colors},
        layouts_(layouts),
        tile_lists_(tile_lists) {
    const ImageBatchShape dims = {images, count, width, height};
    const size_t primitives = size_t(scenes) * count, rays = dims.pixels();
    in_.primitives = {
        scenes,
        count,
        checked_data(positions, primitives * 3, device, "positions"),
        checked_data(rotations, primitives * 9, device, "rotations"),
        checked_data(inverse_scales, primitives * 3, device, "inverse_scales"),
        checked_voxels(templates, primitives, kTemplateChannels, "template"),
        warps ? checked_voxels(*warps, primitives, kWarpChannels, "warp") : Voxels{nullptr, 0, {0, 1, 1, 1}},
        fade_scale,
        fade_exponent,
        reinterpret_cast<const PrimitiveLayout*>(
            checked_data(layouts, primitives * kLayoutSize, device, "layouts"))};
    in_.ray_source = {dims,
                      step_size,
                      checked_data(origins, rays * 3, device, "origins"),
                      checked_data(directions, rays * 3, device, "directions"),
                      checked_data(spans, rays * 2, device, "spans"),
                      checked_cameras(viewmats, intrinsics, images, width, height, camera_model, device),
                      volume_radius,
                      near,
                      far,
                      checked_data(depth_limits, rays, device, "depth_limits")};
    in_.splats =
        splats ? checked_tiled_splats(*splats, splat_colors.value(), tile_lists.value()) : TiledSplats{};
    in_.for_backward = for_backward;
    if (reinterpret_cast<uintptr_t>(templates.data()) % 16 && device.is_cuda()) {
      throw std::invalid_argument("template: is not at a multiple of 16 bytes");
    }
  }

  // The sizes of the saved and the scratch workspace.
  std::pair<size_t, size_t> forward_bytes() const {
    OpMemory sizes;
    run_forward(sizes, {});
    return {sizes.saved.used(), sizes.scratch.used()};
  }

  size_t backward_bytes(bool needs_poses, bool needs_templates, bool needs_warps, bool needs_rays,
                        bool needs_cameras, bool needs_splats) const {
    float placeholder;
    gaussians3d::Splat placeholder_splat;
    const auto pointer_if = [&](bool needed) { return needed ? &placeholder : nullptr; };
    OpMemory sizes;
    run_backward(sizes, {.positions = pointer_if(needs_poses),
                         .templates = pointer_if(needs_templates),
                         .warps = pointer_if(needs_warps),
                         .origins = pointer_if(needs_rays),
                         .cameras = pointer_if(needs_cameras),
                         .splats = needs_splats ? &placeholder_splat : nullptr});
    return sizes.scratch.used();
  }

  void forward(Workspace scratch, Array<float> color, Array<float> alpha, Array<float> depth,
               Workspace saved) const {
    const auto [saved_bytes, scratch_bytes] = forward_bytes();
    OpMemory memory = checked_memory(saved, saved_bytes, scratch, scratch_bytes, device_);
    const size_t rays = in_.ray_source.num_rays();
    run_forward(memory,
                {checked_data(color, rays * 3, device_, "color"), checked_data(alpha, rays, device_, "alpha"),
                 checked_data(depth, rays, device_, "depth")});
  }

  void backward(Workspace scratch, Workspace saved, OptionalInput grad_color, OptionalInput grad_alpha,
                OptionalInput grad_depth, OptionalOutput grad_positions, OptionalOutput grad_rotations,
                OptionalOutput grad_inverse_scales, OptionalOutput grad_templates, OptionalOutput grad_warps,
                OptionalOutput grad_origins, OptionalOutput grad_directions, OptionalOutput grad_spans,
                OptionalOutput grad_camera_partials, OptionalOutput grad_splats,
                OptionalOutput grad_splat_colors) const {
    if (!in_.for_backward) throw std::invalid_argument("the forward pass saved nothing for a backward one");
    const ImageBatchShape& dims = in_.ray_source.dims;
    const size_t rays = dims.pixels(), primitives = in_.primitives.total(),
                 num_splats = in_.splats.grid.primitives();
    const size_t partials = size_t(dims.images) * partials_per_camera(dims);
    const Gradients grad = {
        checked_data(grad_color, rays * 3, device_, "grad_color"),
        checked_data(grad_alpha, rays, device_, "grad_alpha"),
        checked_data(grad_depth, rays, device_, "grad_depth"),
        checked_data(grad_positions, primitives * 3, device_, "grad_positions"),
        checked_data(grad_rotations, primitives * 9, device_, "grad_rotations"),
        checked_data(grad_inverse_scales, primitives * 3, device_, "grad_inverse_scales"),
        checked_data(grad_templates, in_.primitives.template_values(), device_, "grad_template"),
        checked_data(grad_warps, in_.primitives.warp_values(), device_, "grad_warp"),
        checked_data(grad_origins, rays * 3, device_, "grad_origins"),
        checked_data(grad_directions, rays * 3, device_, "grad_directions"),
        checked_data(grad_spans, rays * 2, device_, "grad_spans"),
        checked_data(grad_camera_partials, partials * Camera<float>::kSize, device_, "grad_camera_partials"),
        grad_splats ? gaussians3d::checked_splats(*grad_splats, num_splats, device_) : nullptr,
        checked_data(grad_splat_colors, num_splats * 3, device_, "grad_splat_colors")};
    const size_t scratch_bytes =
        backward_bytes(grad.positions, grad.templates, grad.warps, grad.origins, grad.cameras, grad.splats);
    OpMemory memory = checked_memory(saved, forward_bytes().first, scratch, scratch_bytes, device_);
    run_backward(memory, grad);
  }

 private:
  // Checks an array of voxel grids. With layouts it is a flat list of voxels.
  Voxels checked_voxels(const FloatInput& array, size_t primitives, int channels, const char* name) const {
    if (layouts_) return {checked_data(array, 0, device_, name), array.size() / channels, {}};
    if (array.ndim() < 5) throw std::invalid_argument(std::string(name) + ": has too few axes");
    const auto side = [&](int from_last) { return int(array.shape(array.ndim() - 2 - from_last)); };
    const size_t count = primitives * side(2) * side(1) * side(0);
    return {checked_data(array, count * channels, device_, name), count, {0, side(2), side(1), side(0)}};
  }

  TiledSplats checked_tiled_splats(const FloatInput& splats, const FloatInput& colors,
                                   const Array<int>& memory) const {
    if (!layouts_ || in_.ray_source.origins || in_.primitives.scenes != 1) {
      throw std::invalid_argument("splats: need cameras, and one scene with layouts");
    }
    TileGrid grid = {in_.ray_source.dims};
    grid.count = int(splats.shape(splats.ndim() - 2));
    const TileLists lists(grid, checked_data(memory, TileLists::size(grid, 0), device_, "tile_lists"),
                          memory.size());
    return {grid,
            gaussians3d::checked_splats(splats, grid.primitives(), device_),
            checked_data(colors, size_t(grid.primitives()) * 3, device_, "splat_colors"),
            lists.starts,
            device_.is_cuda() ? lists.ends : lists.starts + 1,
            lists.isects.ids,
            lists.isects.keys};
  }

  void run_forward(OpMemory& memory, const Outputs& out) const {
    dispatch<Kernels>(device_, [&](auto backend) { backend.forward(in_, memory, out); });
  }

  void run_backward(OpMemory& memory, const Gradients& grad) const {
    dispatch<Kernels>(device_, [&](auto backend) { backend.backward(in_, memory, grad); });
  }

  Device device_;
  OptionalInput arrays_[13];
  OptionalArray<const int> layouts_;
  OptionalArray<int> tile_lists_;
  Inputs in_;
};

}  // namespace

void bind(nb::module_ module) {
  using namespace nb::literals;
  module.attr("max_primitives") = kMaxPrimitives;
  module.attr("max_steps") = kMaxSteps;
  module.attr("max_stride") = kMaxStride;
  module.attr("rays_per_partial") = kRaysPerPartial;
  nb::class_<RayMarcher>(module, "RayMarcher", "One call of MVP ray marching, which holds its input arrays.")
      .def(nb::init<const Device&, FloatInput, FloatInput, FloatInput, FloatInput, OptionalInput,
                    OptionalInput, OptionalInput, OptionalInput, OptionalInput, OptionalInput, OptionalInput,
                    OptionalArray<const int>, OptionalInput, OptionalInput, OptionalArray<int>, int, int, int,
                    int, int, int, float, float, float, float, float, float, bool>(),
           "device"_a, "positions"_a, "rotations"_a, "inverse_scales"_a, "templates"_a, "warps"_a,
           "origins"_a, "directions"_a, "spans"_a, "viewmats"_a, "intrinsics"_a, "depth_limits"_a,
           "layouts"_a, "splats"_a, "splat_colors"_a, "tile_lists"_a, "scenes"_a, "count"_a, "images"_a,
           "width"_a, "height"_a, "camera_model"_a, "step_size"_a, "fade_scale"_a, "fade_exponent"_a,
           "volume_radius"_a, "near"_a, "far"_a, "for_backward"_a,
           "Takes `count` primitives a scene, with templates (..., Z, Y, X, 4), and either rays or cameras.")
      .def("forward_bytes", &RayMarcher::forward_bytes,
           "Returns the bytes of `saved` and of `scratch` that `forward` needs.")
      .def("backward_bytes", &RayMarcher::backward_bytes, "needs_poses"_a, "needs_templates"_a,
           "needs_warps"_a, "needs_rays"_a, "needs_cameras"_a, "needs_splats"_a,
           "Returns the bytes of `scratch` that `backward` needs for these gradients.")
      .def(
          "forward", &RayMarcher::forward, "scratch"_a, "color"_a, "alpha"_a, "depth"_a, "saved"_a,
          ReleaseGil(),
          "Builds the BVH and marches the rays into color (images, H, W, 3), alpha and depth (images, H, W).")
      .def("backward", &RayMarcher::backward, "scratch"_a, "saved"_a, "grad_color"_a, "grad_alpha"_a,
           "grad_depth"_a, "grad_positions"_a, "grad_rotations"_a, "grad_inverse_scales"_a,
           "grad_templates"_a, "grad_warps"_a, "grad_origins"_a, "grad_directions"_a, "grad_spans"_a,
           "grad_camera_partials"_a, "grad_splats"_a, "grad_splat_colors"_a, ReleaseGil(),
           "Writes each input gradient that is not None. Those of grids and splats must be zero on entry.");
}

}  // namespace rk::mvp

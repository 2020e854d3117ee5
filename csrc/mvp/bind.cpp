// One call of the MVP op, as Python sees it.
#include "core/bind.h"

#include <nanobind/stl/pair.h>

#include "gaussians3d/bind.h"
#include "mvp/op.h"

namespace rk::mvp {
namespace {

constexpr int kLayoutSize = sizeof(BoxLayout) / sizeof(int);

// It holds its arrays, so the pointers stay good while it lives.
class Call {
 public:
  Call(const Device& device, FloatInput positions, FloatInput rotations, FloatInput inverse_scales,
       FloatInput templates, OptionalInput warps, OptionalInput origins, OptionalInput directions,
       OptionalInput spans, OptionalInput viewmats, OptionalInput intrinsics, OptionalInput limits,
       OptionalArray<const int> layouts, OptionalInput splats, OptionalInput splat_colors,
       OptionalArray<int> lists, int scenes, int count, int images, int width, int height, int camera_model,
       float step, float fade_scale, float fade_exponent, float volume_radius, float near, float far,
       bool for_backward)
      : device_(device),
        held_{positions, rotations, inverse_scales, templates, warps,  origins,     directions,
              spans,     viewmats,  intrinsics,     limits,    splats, splat_colors},
        layouts_(layouts),
        lists_(lists) {
    const ImageBatchShape dims = {images, count, width, height};
    const size_t boxes = size_t(scenes) * count, rays = dims.pixels();
    in_.boxes = {
        scenes,
        count,
        checked_data(positions, boxes * 3, device, "positions"),
        checked_data(rotations, boxes * 9, device, "rotations"),
        checked_data(inverse_scales, boxes * 3, device, "inverse_scales"),
        voxels_of(templates, boxes, kTemplateChannels, "template"),
        warps ? voxels_of(*warps, boxes, kWarpChannels, "warp") : Voxels{nullptr, 0, {0, 1, 1, 1}},
        fade_scale,
        fade_exponent,
        reinterpret_cast<const BoxLayout*>(checked_data(layouts, boxes * kLayoutSize, device, "layouts"))};
    in_.sight = {dims,
                 step,
                 checked_data(origins, rays * 3, device, "origins"),
                 checked_data(directions, rays * 3, device, "directions"),
                 checked_data(spans, rays * 2, device, "spans"),
                 checked_cameras(viewmats, intrinsics, images, width, height, camera_model, device),
                 volume_radius,
                 near,
                 far,
                 checked_data(limits, rays, device, "limits")};
    in_.splats = splats ? tiled_splats(*splats, splat_colors.value(), lists.value()) : TiledSplats{};
    in_.for_backward = for_backward;
    if (reinterpret_cast<uintptr_t>(templates.data()) % 16 && device.is_cuda()) {
      throw std::invalid_argument("template: is not at a multiple of 16 bytes");
    }
  }

  // The bytes that are kept, and those of the scratch.
  std::pair<size_t, size_t> forward_bytes() const {
    OpMemory sizes;
    run_forward(sizes, {});
    return {sizes.saved.used(), sizes.scratch.used()};
  }

  size_t backward_bytes(bool to_poses, bool to_templates, bool to_warps, bool to_rays, bool to_cameras,
                        bool to_splats) const {
    float somewhere;
    gaussians3d::Splat some_splat;
    const auto given = [&](bool wanted) { return wanted ? &somewhere : nullptr; };
    OpMemory sizes;
    run_backward(sizes, {.positions = given(to_poses),
                         .templates = given(to_templates),
                         .warps = given(to_warps),
                         .origins = given(to_rays),
                         .cameras = given(to_cameras),
                         .splats = to_splats ? &some_splat : nullptr});
    return sizes.scratch.used();
  }

  void forward(Workspace scratch, Array<float> color, Array<float> alpha, Array<float> depth,
               Workspace kept) const {
    const auto [kept_bytes, scratch_bytes] = forward_bytes();
    OpMemory memory = checked_memory(kept, kept_bytes, scratch, scratch_bytes, device_);
    const size_t rays = in_.sight.rays();
    run_forward(memory,
                {checked_data(color, rays * 3, device_, "color"), checked_data(alpha, rays, device_, "alpha"),
                 checked_data(depth, rays, device_, "depth")});
  }

  void backward(Workspace scratch, Workspace kept, OptionalInput color, OptionalInput alpha,
                OptionalInput depth, OptionalOutput positions, OptionalOutput rotations,
                OptionalOutput inverse_scales, OptionalOutput templates, OptionalOutput warps,
                OptionalOutput origins, OptionalOutput directions, OptionalOutput spans,
                OptionalOutput cameras, OptionalOutput splats, OptionalOutput splat_colors) const {
    if (!in_.for_backward) throw std::invalid_argument("the forward pass kept nothing for a backward one");
    const ImageBatchShape& dims = in_.sight.dims;
    const size_t rays = dims.pixels(), boxes = in_.boxes.total(), items = in_.splats.grid.primitives();
    const size_t parts = size_t(dims.images) * parts_per_camera(dims);
    const Gradients grad = {checked_data(color, rays * 3, device_, "grad_color"),
                            checked_data(alpha, rays, device_, "grad_alpha"),
                            checked_data(depth, rays, device_, "grad_depth"),
                            checked_data(positions, boxes * 3, device_, "grad_positions"),
                            checked_data(rotations, boxes * 9, device_, "grad_rotations"),
                            checked_data(inverse_scales, boxes * 3, device_, "grad_inverse_scales"),
                            checked_data(templates, in_.boxes.template_values(), device_, "grad_template"),
                            checked_data(warps, in_.boxes.warp_values(), device_, "grad_warp"),
                            checked_data(origins, rays * 3, device_, "grad_origins"),
                            checked_data(directions, rays * 3, device_, "grad_directions"),
                            checked_data(spans, rays * 2, device_, "grad_spans"),
                            checked_data(cameras, parts * Camera<float>::kSize, device_, "cameras"),
                            splats ? gaussians3d::checked_splats(*splats, items, device_) : nullptr,
                            checked_data(splat_colors, items * 3, device_, "grad_splat_colors")};
    const size_t scratch_bytes =
        backward_bytes(grad.positions, grad.templates, grad.warps, grad.origins, grad.cameras, grad.splats);
    OpMemory memory = checked_memory(kept, forward_bytes().first, scratch, scratch_bytes, device_);
    run_backward(memory, grad);
  }

 private:
  // With layouts the array is a plain list of voxels.
  Voxels voxels_of(const FloatInput& array, size_t boxes, int channels, const char* name) const {
    if (layouts_) return {checked_data(array, 0, device_, name), array.size() / channels, {}};
    if (array.ndim() < 5) throw std::invalid_argument(std::string(name) + ": has too few axes");
    const auto side = [&](int from_last) { return int(array.shape(array.ndim() - 2 - from_last)); };
    const size_t count = boxes * side(2) * side(1) * side(0);
    return {checked_data(array, count * channels, device_, name), count, {0, side(2), side(1), side(0)}};
  }

  TiledSplats tiled_splats(const FloatInput& splats, const FloatInput& colors,
                           const Array<int>& memory) const {
    if (!layouts_ || in_.sight.origins || in_.boxes.scenes != 1) {
      throw std::invalid_argument("splats: need cameras, and one scene with layouts");
    }
    TileGrid grid = {in_.sight.dims};
    grid.count = int(splats.shape(splats.ndim() - 2));
    const TileLists lists(grid, checked_data(memory, TileLists::size(grid, 0), device_, "lists"),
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
  OptionalInput held_[13];
  OptionalArray<const int> layouts_;
  OptionalArray<int> lists_;
  Inputs in_;
};

}  // namespace

void bind(nb::module_ module) {
  module.attr("most_boxes") = kMaxBoxes;
  module.attr("most_steps") = kMaxSteps;
  module.attr("max_stride") = kMaxStride;
  module.attr("rays_per_part") = kRaysPerPart;
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Device&, FloatInput, FloatInput, FloatInput, FloatInput, OptionalInput,
                    OptionalInput, OptionalInput, OptionalInput, OptionalInput, OptionalInput, OptionalInput,
                    OptionalArray<const int>, OptionalInput, OptionalInput, OptionalArray<int>, int, int, int,
                    int, int, int, float, float, float, float, float, float, bool>())
      .def("forward_bytes", &Call::forward_bytes)
      .def("backward_bytes", &Call::backward_bytes)
      .def("forward", &Call::forward, ReleaseGil())
      .def("backward", &Call::backward, ReleaseGil());
}

}  // namespace rk::mvp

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
  Call(const Device& device, Values positions, Values rotations, Values inverse_scales, Values templates,
       MaybeValues warps, MaybeValues origins, MaybeValues directions, MaybeValues spans,
       MaybeValues viewmats, MaybeValues intrinsics, MaybeValues limits, Maybe<const int> layouts,
       MaybeValues splats, MaybeValues splat_colors, Maybe<int> lists, int scenes, int count, int pictures,
       int width, int height, int lens, float step, float fade_scale, float fade_exponent,
       float volume_radius, float near, float far, bool for_backward)
      : device_(device),
        held_{positions, rotations, inverse_scales, templates, warps,  origins,     directions,
              spans,     viewmats,  intrinsics,     limits,    splats, splat_colors},
        layouts_(layouts),
        lists_(lists) {
    const Canvas canvas = {pictures, count, width, height};
    const size_t boxes = size_t(scenes) * count, rays = canvas.pixels();
    in_.boxes = {
        scenes,
        count,
        checked(positions, boxes * 3, device, "positions"),
        checked(rotations, boxes * 9, device, "rotations"),
        checked(inverse_scales, boxes * 3, device, "inverse_scales"),
        voxels_of(templates, boxes, kTemplateChannels, "template"),
        warps ? voxels_of(*warps, boxes, kWarpChannels, "warp") : Voxels{nullptr, 0, {0, 1, 1, 1}},
        fade_scale,
        fade_exponent,
        reinterpret_cast<const BoxLayout*>(checked(layouts, boxes * kLayoutSize, device, "layouts"))};
    in_.sight = {canvas,
                 step,
                 checked(origins, rays * 3, device, "origins"),
                 checked(directions, rays * 3, device, "directions"),
                 checked(spans, rays * 2, device, "spans"),
                 cameras_of(viewmats, intrinsics, pictures, width, height, lens, device),
                 volume_radius,
                 near,
                 far,
                 checked(limits, rays, device, "limits")};
    in_.splats = splats ? tiled_splats(*splats, splat_colors.value(), lists.value()) : TiledSplats{};
    in_.for_backward = for_backward;
    if (reinterpret_cast<uintptr_t>(templates.data()) % 16 && device.is_cuda()) {
      throw std::invalid_argument("template: is not at a multiple of 16 bytes");
    }
  }

  // The bytes that are kept, and those of the scratch.
  std::pair<size_t, size_t> forward_bytes() const {
    Memory sizes;
    run_forward(sizes, {});
    return {sizes.kept.used(), sizes.scratch.used()};
  }

  size_t backward_bytes(bool to_poses, bool to_templates, bool to_warps, bool to_rays, bool to_cameras,
                        bool to_splats) const {
    float somewhere;
    gaussians3d::Splat some_splat;
    const auto given = [&](bool wanted) { return wanted ? &somewhere : nullptr; };
    Memory sizes;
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
    Memory memory = memory_of(kept, kept_bytes, scratch, scratch_bytes, device_);
    const size_t rays = in_.sight.rays();
    run_forward(memory, {checked(color, rays * 3, device_, "color"), checked(alpha, rays, device_, "alpha"),
                         checked(depth, rays, device_, "depth")});
  }

  void backward(Workspace scratch, Workspace kept, MaybeValues color, MaybeValues alpha, MaybeValues depth,
                MaybeResults positions, MaybeResults rotations, MaybeResults inverse_scales,
                MaybeResults templates, MaybeResults warps, MaybeResults origins, MaybeResults directions,
                MaybeResults spans, MaybeResults cameras, MaybeResults splats,
                MaybeResults splat_colors) const {
    if (!in_.for_backward) throw std::invalid_argument("the forward pass kept nothing for a backward one");
    const Canvas& canvas = in_.sight.canvas;
    const size_t rays = canvas.pixels(), boxes = in_.boxes.total(), items = in_.splats.grid.items();
    const size_t parts = size_t(canvas.pictures) * parts_per_camera(canvas);
    const Gradients grad = {checked(color, rays * 3, device_, "grad_color"),
                            checked(alpha, rays, device_, "grad_alpha"),
                            checked(depth, rays, device_, "grad_depth"),
                            checked(positions, boxes * 3, device_, "grad_positions"),
                            checked(rotations, boxes * 9, device_, "grad_rotations"),
                            checked(inverse_scales, boxes * 3, device_, "grad_inverse_scales"),
                            checked(templates, in_.boxes.template_values(), device_, "grad_template"),
                            checked(warps, in_.boxes.warp_values(), device_, "grad_warp"),
                            checked(origins, rays * 3, device_, "grad_origins"),
                            checked(directions, rays * 3, device_, "grad_directions"),
                            checked(spans, rays * 2, device_, "grad_spans"),
                            checked(cameras, parts * Camera<float>::kSize, device_, "cameras"),
                            splats ? gaussians3d::splats_of(*splats, items, device_) : nullptr,
                            checked(splat_colors, items * 3, device_, "grad_splat_colors")};
    const size_t scratch_bytes =
        backward_bytes(grad.positions, grad.templates, grad.warps, grad.origins, grad.cameras, grad.splats);
    Memory memory = memory_of(kept, forward_bytes().first, scratch, scratch_bytes, device_);
    run_backward(memory, grad);
  }

 private:
  // With layouts the array is a plain list of voxels.
  Voxels voxels_of(const Values& array, size_t boxes, int channels, const char* name) const {
    if (layouts_) return {checked(array, 0, device_, name), array.size() / channels, {}};
    if (array.ndim() < 5) throw std::invalid_argument(std::string(name) + ": has too few axes");
    const auto side = [&](int from_last) { return int(array.shape(array.ndim() - 2 - from_last)); };
    const size_t count = boxes * side(2) * side(1) * side(0);
    return {checked(array, count * channels, device_, name), count, {0, side(2), side(1), side(0)}};
  }

  TiledSplats tiled_splats(const Values& splats, const Values& colors, const Array<int>& memory) const {
    if (!layouts_ || in_.sight.origins || in_.boxes.scenes != 1) {
      throw std::invalid_argument("splats: need cameras, and one scene with layouts");
    }
    TileGrid grid = {in_.sight.canvas};
    grid.count = int(splats.shape(splats.ndim() - 2));
    const TileLists lists(grid, checked(memory, TileLists::size(grid, 0), device_, "lists"), memory.size());
    return {grid,
            gaussians3d::splats_of(splats, grid.items(), device_),
            checked(colors, size_t(grid.items()) * 3, device_, "splat_colors"),
            lists.starts,
            device_.is_cuda() ? lists.ends : lists.starts + 1,
            lists.pairs.items,
            lists.pairs.keys};
  }

  void run_forward(Memory& memory, const Outputs& out) const {
    dispatch<Kernels>(device_, [&](auto on) { on.forward(in_, memory, out); });
  }

  void run_backward(Memory& memory, const Gradients& grad) const {
    dispatch<Kernels>(device_, [&](auto on) { on.backward(in_, memory, grad); });
  }

  Device device_;
  MaybeValues held_[13];
  Maybe<const int> layouts_;
  Maybe<int> lists_;
  Inputs in_;
};

}  // namespace

void bind(nb::module_ module) {
  module.attr("most_boxes") = kMostBoxes;
  module.attr("most_steps") = kMostSteps;
  module.attr("max_stride") = kMaxStride;
  module.attr("rays_per_part") = kRaysPerPart;
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Device&, Values, Values, Values, Values, MaybeValues, MaybeValues, MaybeValues,
                    MaybeValues, MaybeValues, MaybeValues, MaybeValues, Maybe<const int>, MaybeValues,
                    MaybeValues, Maybe<int>, int, int, int, int, int, int, float, float, float, float, float,
                    float, bool>())
      .def("forward_bytes", &Call::forward_bytes)
      .def("backward_bytes", &Call::backward_bytes)
      .def("forward", &Call::forward, WithoutGil())
      .def("backward", &Call::backward, WithoutGil());
}

}  // namespace rk::mvp

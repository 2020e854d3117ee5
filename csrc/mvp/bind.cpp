// One call of the MVP op, as Python sees it.
#include "core/bind.h"

#include <nanobind/stl/pair.h>

#include "mvp/op.h"

namespace rk::mvp {
namespace {

// It holds its arrays, so the pointers stay good while it lives.
class Call {
 public:
  Call(const Device& device, Values positions, Values rotations, Values inverse_scales, Values templates,
       MaybeValues warps, MaybeValues origins, MaybeValues directions, MaybeValues spans,
       MaybeValues viewmats, MaybeValues intrinsics, MaybeValues limits, int scenes, int count, int pictures,
       int width, int height, int lens, float step, float fade_scale, float fade_exponent,
       float volume_radius, float near, float far, bool for_backward)
      : device_(device), held_{positions,  rotations, inverse_scales, templates,  warps, origins,
                               directions, spans,     viewmats,       intrinsics, limits} {
    const Canvas canvas = {pictures, count, width, height};
    const size_t boxes = size_t(scenes) * count, rays = canvas.pixels();
    in_.boxes = {scenes,
                 count,
                 checked(positions, boxes * 3, device, "positions"),
                 checked(rotations, boxes * 9, device, "rotations"),
                 checked(inverse_scales, boxes * 3, device, "inverse_scales"),
                 voxels_of(templates, boxes, kTemplateChannels, "template"),
                 warps ? voxels_of(*warps, boxes, kWarpChannels, "warp") : Voxels{nullptr, 1, 1, 1},
                 fade_scale,
                 fade_exponent};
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

  size_t backward_bytes(bool to_poses, bool to_templates, bool to_warps, bool to_rays) const {
    float somewhere;
    const auto given = [&](bool wanted) { return wanted ? &somewhere : nullptr; };
    Memory sizes;
    run_backward(sizes, {.positions = given(to_poses),
                         .templates = given(to_templates),
                         .warps = given(to_warps),
                         .origins = given(to_rays)});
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
                MaybeResults spans, MaybeResults cameras) const {
    if (!in_.for_backward) throw std::invalid_argument("the forward pass kept nothing for a backward one");
    const Canvas& canvas = in_.sight.canvas;
    const size_t rays = canvas.pixels(), boxes = in_.boxes.total();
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
                            checked(cameras, parts * Camera<float>::kSize, device_, "cameras")};
    const size_t scratch_bytes =
        backward_bytes(grad.positions, grad.templates, grad.warps, grad.reach_rays());
    Memory memory = memory_of(kept, forward_bytes().first, scratch, scratch_bytes, device_);
    run_backward(memory, grad);
  }

 private:
  Voxels voxels_of(const Values& array, size_t boxes, int channels, const char* name) const {
    if (array.ndim() < 5) throw std::invalid_argument(std::string(name) + ": has too few axes");
    const auto side = [&](int from_last) { return int(array.shape(array.ndim() - 2 - from_last)); };
    return {checked(array, boxes * side(2) * side(1) * side(0) * channels, device_, name), side(2), side(1),
            side(0)};
  }

  void run_forward(Memory& memory, const Outputs& out) const {
    dispatch<Kernels>(device_, [&](auto on) { on.forward(in_, memory, out); });
  }

  void run_backward(Memory& memory, const Gradients& grad) const {
    dispatch<Kernels>(device_, [&](auto on) { on.backward(in_, memory, grad); });
  }

  Device device_;
  MaybeValues held_[11];
  Inputs in_;
};

}  // namespace

void bind(nb::module_ module) {
  module.attr("most_boxes") = kMostBoxes;
  module.attr("most_steps") = kMostSteps;
  module.attr("rays_per_part") = kRaysPerPart;
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Device&, Values, Values, Values, Values, MaybeValues, MaybeValues, MaybeValues,
                    MaybeValues, MaybeValues, MaybeValues, MaybeValues, int, int, int, int, int, int, float,
                    float, float, float, float, float, bool>())
      .def("forward_bytes", &Call::forward_bytes)
      .def("backward_bytes", &Call::backward_bytes)
      .def("forward", &Call::forward, WithoutGil())
      .def("backward", &Call::backward, WithoutGil());
}

}  // namespace rk::mvp

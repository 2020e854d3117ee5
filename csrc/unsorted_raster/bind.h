// One call of a family's op, as Python sees it.
#pragma once

#include <nanobind/stl/pair.h>

#include "core/bind.h"
#include "unsorted_raster/op.h"

namespace rk::unsorted_raster {

// It holds its arrays, so the pointers stay good while it lives.
template <class Settings, class... Options>
class Call {
  template <class On>
  using KernelsOn = Kernels<Settings, On>;

 public:
  Call(const Device& device, Values positions, Values radii, Values features, MaybeValues opacities,
       MaybeValues backgrounds, Values viewmats, Values intrinsics, int pictures, int count, int channels,
       int width, int height, int lens, int slots, float near, float far, bool for_backward,
       Options... options)
      : device_(device),
        held_{positions, radii, features, opacities, backgrounds, viewmats, intrinsics},
        settings_{options...} {
    const size_t views = pictures, items = views * count;
    in_ = {.canvas = {pictures, count, width, height},
           .cameras = cameras_of(viewmats, intrinsics, views, width, height, lens, device),
           .positions = checked(positions, items * 3, device, "positions"),
           .radii = checked(radii, items, device, "radii"),
           .features = checked(features, items * channels, device, "features"),
           .opacities = checked(opacities, items, device, "opacities"),
           .backgrounds = checked(backgrounds, views * channels, device, "backgrounds"),
           .channels = channels,
           .slots = slots,
           .near = near,
           .far = far,
           .for_backward = for_backward};
  }

  // The bytes that are kept, and those of the scratch.
  std::pair<size_t, size_t> forward_bytes() const {
    Memory sizes;
    run_forward(sizes, {});
    return {sizes.kept.used(), sizes.scratch.used()};
  }

  size_t backward_bytes() const {
    Memory sizes;
    run_backward(sizes, {});
    return sizes.scratch.used();
  }

  void forward(Workspace scratch, Array<float> color, Array<float> alpha, Array<float> depth,
               Maybe<int> items, MaybeResults depths, MaybeResults details, Workspace kept) const {
    const auto [kept_bytes, scratch_bytes] = forward_bytes();
    Memory memory = memory_of(kept, kept_bytes, scratch, scratch_bytes, device_);
    const size_t pixels = in_.canvas.pixels(), places = pixels * in_.slots;
    Outputs out = {checked(color, pixels * in_.channels, device_, "color"),
                   checked(alpha, pixels, device_, "alpha"), checked(depth, pixels, device_, "depth")};
    if (items) {
      out.listing = {checked(items, places, device_, "items"),
                     checked(depths.value(), places, device_, "depths"),
                     checked(details.value(), pixels * details_for(in_.slots), device_, "details")};
    }
    run_forward(memory, out);
  }

  void backward(Workspace scratch, Workspace kept, MaybeValues color, MaybeValues alpha, MaybeValues depth,
                MaybeValues listed_depths, MaybeValues listed_details, MaybeResults positions,
                MaybeResults radii, MaybeResults features, MaybeResults opacities, MaybeResults exposure,
                MaybeResults cameras, MaybeResults reached) const {
    if (!in_.for_backward) throw std::invalid_argument("the forward pass kept nothing for a backward one");
    Memory memory = memory_of(kept, forward_bytes().first, scratch, backward_bytes(), device_);
    const size_t pixels = in_.canvas.pixels(), items = in_.canvas.items();
    const size_t parts = size_t(in_.canvas.pictures) * ceil_div(in_.canvas.count, kItemsPerPart);
    const Gradients grad = {checked(color, pixels * in_.channels, device_, "grad_color"),
                            checked(alpha, pixels, device_, "grad_alpha"),
                            checked(depth, pixels, device_, "grad_depth"),
                            checked(listed_depths, pixels * in_.slots, device_, "grad_depths"),
                            checked(listed_details, pixels * details_for(in_.slots), device_, "grad_details"),
                            checked(positions, items * 3, device_, "grad_positions"),
                            checked(radii, items, device_, "grad_radii"),
                            checked(features, items * in_.channels, device_, "grad_features"),
                            checked(opacities, items, device_, "grad_opacities"),
                            checked(cameras, parts * Camera<float>::kSize, device_, "cameras"),
                            checked(exposure, pixels, device_, "exposure"),
                            checked(reached, items, device_, "reached")};
    run_backward(memory, grad);
  }

  static void bind(nb::module_ module) {
    module.attr("items_per_part") = kItemsPerPart;
    module.def("details_for", details_for);
    nb::class_<Call>(module, "Call")
        .def(nb::init<const Device&, Values, Values, Values, MaybeValues, MaybeValues, Values, Values, int,
                      int, int, int, int, int, int, float, float, bool, Options...>())
        .def("forward_bytes", &Call::forward_bytes)
        .def("backward_bytes", &Call::backward_bytes)
        .def("forward", &Call::forward, WithoutGil())
        .def("backward", &Call::backward, WithoutGil());
  }

 private:
  static int details_for(int slots) { return Settings::details_for(slots); }

  void run_forward(Memory& memory, const Outputs& out) const {
    dispatch<KernelsOn>(device_, [&](auto on) { on.forward(in_, settings_, memory, out); });
  }

  void run_backward(Memory& memory, const Gradients& grad) const {
    dispatch<KernelsOn>(device_, [&](auto on) { on.backward(in_, settings_, memory, grad); });
  }

  Device device_;
  MaybeValues held_[7];
  Settings settings_;
  Inputs in_;
};

}  // namespace rk::unsorted_raster

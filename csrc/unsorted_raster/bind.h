// One call of a family's op, as Python sees it.
#pragma once

#include <nanobind/stl/pair.h>

#include "core/bind.h"
#include "unsorted_raster/op.h"

namespace rk::unsorted_raster {

// It holds its arrays, so the pointers stay good while it lives.
template <class Settings, class... Options>
class Call {
  template <class Backend>
  using KernelsOn = Kernels<Settings, Backend>;

 public:
  Call(const Device& device, FloatInput positions, FloatInput radii, FloatInput features,
       OptionalInput opacities, OptionalInput backgrounds, FloatInput viewmats, FloatInput intrinsics,
       int images, int count, int channels, int width, int height, int camera_model, int slots, float near,
       float far, bool for_backward, Options... options)
      : device_(device),
        held_{positions, radii, features, opacities, backgrounds, viewmats, intrinsics},
        settings_{options...} {
    const size_t views = images, items = views * count;
    in_ = {.dims = {images, count, width, height},
           .cameras = checked_cameras(viewmats, intrinsics, views, width, height, camera_model, device),
           .positions = checked_data(positions, items * 3, device, "positions"),
           .radii = checked_data(radii, items, device, "radii"),
           .features = checked_data(features, items * channels, device, "features"),
           .opacities = checked_data(opacities, items, device, "opacities"),
           .backgrounds = checked_data(backgrounds, views * channels, device, "backgrounds"),
           .channels = channels,
           .slots = slots,
           .near = near,
           .far = far,
           .for_backward = for_backward};
  }

  // The bytes that are kept, and those of the scratch.
  std::pair<size_t, size_t> forward_bytes() const {
    OpMemory sizes;
    run_forward(sizes, {});
    return {sizes.saved.used(), sizes.scratch.used()};
  }

  size_t backward_bytes() const {
    OpMemory sizes;
    run_backward(sizes, {});
    return sizes.scratch.used();
  }

  void forward(Workspace scratch, Array<float> color, Array<float> alpha, Array<float> depth,
               OptionalArray<int> items, OptionalOutput depths, OptionalOutput details,
               Workspace kept) const {
    const auto [kept_bytes, scratch_bytes] = forward_bytes();
    OpMemory memory = checked_memory(kept, kept_bytes, scratch, scratch_bytes, device_);
    const size_t pixels = in_.dims.pixels(), places = pixels * in_.slots;
    Outputs out = {checked_data(color, pixels * in_.channels, device_, "color"),
                   checked_data(alpha, pixels, device_, "alpha"),
                   checked_data(depth, pixels, device_, "depth")};
    if (items) {
      out.listing = {checked_data(items, places, device_, "items"),
                     checked_data(depths.value(), places, device_, "depths"),
                     checked_data(details.value(), pixels * details_for(in_.slots), device_, "details")};
    }
    run_forward(memory, out);
  }

  void backward(Workspace scratch, Workspace kept, OptionalInput color, OptionalInput alpha,
                OptionalInput depth, OptionalInput listed_depths, OptionalInput listed_details,
                OptionalOutput positions, OptionalOutput radii, OptionalOutput features,
                OptionalOutput opacities, OptionalOutput exposure, OptionalOutput cameras,
                OptionalOutput reached) const {
    if (!in_.for_backward) throw std::invalid_argument("the forward pass kept nothing for a backward one");
    OpMemory memory = checked_memory(kept, forward_bytes().first, scratch, backward_bytes(), device_);
    const size_t pixels = in_.dims.pixels(), items = in_.dims.primitives();
    const size_t parts = size_t(in_.dims.images) * ceil_div(in_.dims.count, kItemsPerPart);
    const Gradients grad = {
        checked_data(color, pixels * in_.channels, device_, "grad_color"),
        checked_data(alpha, pixels, device_, "grad_alpha"),
        checked_data(depth, pixels, device_, "grad_depth"),
        checked_data(listed_depths, pixels * in_.slots, device_, "grad_depths"),
        checked_data(listed_details, pixels * details_for(in_.slots), device_, "grad_details"),
        checked_data(positions, items * 3, device_, "grad_positions"),
        checked_data(radii, items, device_, "grad_radii"),
        checked_data(features, items * in_.channels, device_, "grad_features"),
        checked_data(opacities, items, device_, "grad_opacities"),
        checked_data(cameras, parts * Camera<float>::kSize, device_, "cameras"),
        checked_data(exposure, pixels, device_, "exposure"),
        checked_data(reached, items, device_, "reached")};
    run_backward(memory, grad);
  }

  static void bind(nb::module_ module) {
    module.attr("items_per_part") = kItemsPerPart;
    module.def("details_for", details_for);
    nb::class_<Call>(module, "Call")
        .def(nb::init<const Device&, FloatInput, FloatInput, FloatInput, OptionalInput, OptionalInput,
                      FloatInput, FloatInput, int, int, int, int, int, int, int, float, float, bool,
                      Options...>())
        .def("forward_bytes", &Call::forward_bytes)
        .def("backward_bytes", &Call::backward_bytes)
        .def("forward", &Call::forward, ReleaseGil())
        .def("backward", &Call::backward, ReleaseGil());
  }

 private:
  static int details_for(int slots) { return Settings::details_for(slots); }

  void run_forward(OpMemory& memory, const Outputs& out) const {
    dispatch<KernelsOn>(device_, [&](auto backend) { backend.forward(in_, settings_, memory, out); });
  }

  void run_backward(OpMemory& memory, const Gradients& grad) const {
    dispatch<KernelsOn>(device_, [&](auto backend) { backend.backward(in_, settings_, memory, grad); });
  }

  Device device_;
  OptionalInput held_[7];
  Settings settings_;
  Inputs in_;
};

}  // namespace rk::unsorted_raster

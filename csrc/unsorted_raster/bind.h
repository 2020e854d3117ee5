// The Python binding of the unsorted rasteriser, for spheres and for points.
#pragma once

#include <nanobind/stl/pair.h>

#include "core/bind.h"
#include "unsorted_raster/op.h"

namespace rk::unsorted_raster {

// One call of a family's op. It holds references to its input arrays, so the pointers stay valid while it
// lives. `Options` are the arguments of the family's `Settings`.
template <class Settings, class... Options>
class RasterizerBinding {
  template <class Backend>
  using KernelsFor = Kernels<Settings, Backend>;

 public:
  RasterizerBinding(const Device& device, FloatInput positions, FloatInput radii, FloatInput features,
                    OptionalInput opacities, OptionalInput backgrounds, FloatInput viewmats,
                    FloatInput intrinsics, int images, int count, int channels, int width, int height,
                    int camera_model, int slots, float near, float far, bool for_backward, Options... options)
      : device_(device),
        arrays_{positions, radii, features, opacities, backgrounds, viewmats, intrinsics},
        settings_{options...} {
    const size_t num_images = images, primitives = num_images * count;
    in_ = {.dims = {images, count, width, height},
           .cameras = checked_cameras(viewmats, intrinsics, num_images, width, height, camera_model, device),
           .positions = checked_data(positions, primitives * 3, device, "positions"),
           .radii = checked_data(radii, primitives, device, "radii"),
           .features = checked_data(features, primitives * channels, device, "features"),
           .opacities = checked_data(opacities, primitives, device, "opacities"),
           .backgrounds = checked_data(backgrounds, num_images * channels, device, "backgrounds"),
           .channels = channels,
           .slots = slots,
           .near = near,
           .far = far,
           .for_backward = for_backward};
  }

  // The sizes of the saved workspace and of the scratch.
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
               OptionalArray<int> indices, OptionalOutput depths, OptionalOutput details,
               Workspace saved) const {
    const auto [saved_bytes, scratch_bytes] = forward_bytes();
    OpMemory memory = checked_memory(saved, saved_bytes, scratch, scratch_bytes, device_);
    const size_t pixels = in_.dims.pixels(), total_slots = pixels * in_.slots;
    Outputs out = {checked_data(color, pixels * in_.channels, device_, "color"),
                   checked_data(alpha, pixels, device_, "alpha"),
                   checked_data(depth, pixels, device_, "depth")};
    if (indices) {
      out.hit_lists = {checked_data(indices, total_slots, device_, "indices"),
                       checked_data(depths.value(), total_slots, device_, "depths"),
                       checked_data(details.value(), pixels * num_details(in_.slots), device_, "details")};
    }
    run_forward(memory, out);
  }

  void backward(Workspace scratch, Workspace saved, OptionalInput grad_color, OptionalInput grad_alpha,
                OptionalInput grad_depth, OptionalInput grad_depths, OptionalInput grad_details,
                OptionalOutput grad_positions, OptionalOutput grad_radii, OptionalOutput grad_features,
                OptionalOutput grad_opacities, OptionalOutput transmittance, OptionalOutput grad_cameras,
                OptionalOutput pixel_counts) const {
    if (!in_.for_backward) throw std::invalid_argument("the forward pass saved nothing for a backward one");
    OpMemory memory = checked_memory(saved, forward_bytes().first, scratch, backward_bytes(), device_);
    const size_t pixels = in_.dims.pixels(), primitives = in_.dims.primitives();
    const size_t partials = size_t(in_.dims.images) * ceil_div(in_.dims.count, kPrimitivesPerPartial);
    const Gradients grad = {
        checked_data(grad_color, pixels * in_.channels, device_, "grad_color"),
        checked_data(grad_alpha, pixels, device_, "grad_alpha"),
        checked_data(grad_depth, pixels, device_, "grad_depth"),
        checked_data(grad_depths, pixels * in_.slots, device_, "grad_depths"),
        checked_data(grad_details, pixels * num_details(in_.slots), device_, "grad_details"),
        checked_data(grad_positions, primitives * 3, device_, "grad_positions"),
        checked_data(grad_radii, primitives, device_, "grad_radii"),
        checked_data(grad_features, primitives * in_.channels, device_, "grad_features"),
        checked_data(grad_opacities, primitives, device_, "grad_opacities"),
        checked_data(grad_cameras, partials * Camera<float>::kSize, device_, "grad_cameras"),
        checked_data(transmittance, pixels, device_, "transmittance"),
        checked_data(pixel_counts, primitives, device_, "pixel_counts")};
    run_backward(memory, grad);
  }

  // `option_names` has an nb::arg for each of `Options`.
  static void bind(nb::module_ module, const char* doc, auto... option_names) {
    using namespace nb::literals;
    module.attr("primitives_per_partial") = kPrimitivesPerPartial;
    module.def("num_details", num_details, "slots"_a, "Returns the floats of `details` for each pixel.");
    nb::class_<RasterizerBinding>(module, "Rasterizer", doc)
        .def(nb::init<const Device&, FloatInput, FloatInput, FloatInput, OptionalInput, OptionalInput,
                      FloatInput, FloatInput, int, int, int, int, int, int, int, float, float, bool,
                      Options...>(),
             "device"_a, "positions"_a, "radii"_a, "features"_a, "opacities"_a.none(), "backgrounds"_a.none(),
             "viewmats"_a, "intrinsics"_a, "images"_a, "count"_a, "channels"_a, "width"_a, "height"_a,
             "camera_model"_a, "slots"_a, "near"_a, "far"_a, "for_backward"_a, option_names...,
             "Takes arrays of shape (images, count, ...). Each pixel lists its `slots` nearest hits.")
        .def("forward_bytes", &RasterizerBinding::forward_bytes,
             "Returns the bytes of `saved` and of the scratch of `forward`.")
        .def("backward_bytes", &RasterizerBinding::backward_bytes,
             "Returns the bytes of the scratch of `backward`.")
        .def(
            "forward", &RasterizerBinding::forward, "scratch"_a, "color"_a, "alpha"_a, "depth"_a,
            "indices"_a.none(), "depths"_a.none(), "details"_a.none(), "saved"_a, ReleaseGil(),
            "Writes `color` (images, height, width, channels), `alpha`, `depth`, and the hit lists if given.")
        .def("backward", &RasterizerBinding::backward, "scratch"_a, "saved"_a, "grad_color"_a.none(),
             "grad_alpha"_a.none(), "grad_depth"_a.none(), "grad_depths"_a.none(), "grad_details"_a.none(),
             "grad_positions"_a.none(), "grad_radii"_a.none(), "grad_features"_a.none(),
             "grad_opacities"_a.none(), "transmittance"_a.none(), "grad_cameras"_a.none(),
             "pixel_counts"_a.none(), ReleaseGil(),
             "Writes the arrays given from `grad_positions` on; `grad_cameras` is (images, partials, 25).");
  }

 private:
  static int num_details(int slots) { return Settings::num_details(slots); }

  void run_forward(OpMemory& memory, const Outputs& out) const {
    dispatch<KernelsFor>(device_, [&](auto backend) { backend.forward(in_, settings_, memory, out); });
  }

  void run_backward(OpMemory& memory, const Gradients& grad) const {
    dispatch<KernelsFor>(device_, [&](auto backend) { backend.backward(in_, settings_, memory, grad); });
  }

  Device device_;
  OptionalInput arrays_[7];
  Settings settings_;
  Inputs in_;
};

}  // namespace rk::unsorted_raster

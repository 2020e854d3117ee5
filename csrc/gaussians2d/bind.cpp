// Python bindings of the 2D Gaussian op.
#include "core/bind.h"

#include "gaussians2d/op.h"

namespace rk::gaussians2d {
namespace {

using namespace nb::literals;

// One call of the op. It keeps its arrays alive, so the pointers stay valid.
class RasterizerBinding {
 public:
  RasterizerBinding(const Device& device, FloatInput means, FloatInput shapes, FloatInput colors, int images,
                    int count, int channels, int width, int height, float cutoff, bool sigma_rho,
                    double window)
      : device_(device), keep_alive_{means, shapes, colors} {
    const size_t num_primitives = size_t(images) * count;
    in_ = {checked_data(means, num_primitives * 2, device, "means"),
           checked_data(shapes, num_primitives * 3, device, "shapes"),
           checked_data(colors, num_primitives * channels, device, "colors"),
           images,
           count,
           channels,
           width,
           height,
           vmin(cutoff, kMaxCutoff),
           sigma_rho,
           window};
  }

  size_t forward_bytes() const {
    return dispatch<Kernels>(device_, [&](auto backend) { return backend.forward_bytes(in_); });
  }
  size_t backward_bytes() const {
    return dispatch<Kernels>(device_, [&](auto backend) { return backend.backward_bytes(in_); });
  }

  void forward(Workspace scratch, Array<float> image, Array<int> order) const {
    void* scratch_data = checked_data(scratch, forward_bytes(), device_, "scratch");
    float* out = checked_data(image, image_size(), device_, "image");
    int* sorted = checked_data(order, order_size(), device_, "order");
    dispatch<Kernels>(device_, [&](auto backend) { backend.forward(in_, scratch_data, out, sorted); });
  }

  void backward(std::optional<Workspace> scratch, FloatInput grad_image, Array<const int> order,
                Array<float> grad_means, Array<float> grad_shapes, Array<float> grad_colors) const {
    const size_t num_primitives = in_.primitives();
    void* scratch_data = checked_scratch(scratch, backward_bytes(), device_);
    const float* grad = checked_data(grad_image, image_size(), device_, "grad_image");
    const int* sorted = checked_data(order, order_size(), device_, "order");
    const Gradients out = {checked_data(grad_means, num_primitives * 2, device_, "grad_means"),
                           checked_data(grad_shapes, num_primitives * 3, device_, "grad_shapes"),
                           checked_data(grad_colors, num_primitives * in_.channels, device_, "grad_colors")};
    dispatch<Kernels>(device_, [&](auto backend) { backend.backward(in_, scratch_data, grad, sorted, out); });
  }

 private:
  size_t order_size() const {
    return size_t(in_.primitives()) * (device_.is_cuda() ? kSavedWordsCuda : kSavedWordsCpu) + kOrderExtras;
  }
  size_t image_size() const { return in_.images * in_.pixels() * in_.channels; }

  Device device_;
  FloatInput keep_alive_[3];
  Inputs in_;
};

}  // namespace

void bind_fit(nb::module_ module);

void bind(nb::module_ module) {
  module.attr("saved_words_cpu") = kSavedWordsCpu;
  module.attr("saved_words_cuda") = kSavedWordsCuda;
  module.attr("order_extras") = kOrderExtras;
  nb::class_<RasterizerBinding>(module, "Rasterizer",
                                "Renders the sum of 2D Gaussians into a batch of images.")
      .def(nb::init<const Device&, FloatInput, FloatInput, FloatInput, int, int, int, int, int, float, bool,
                    double>(),
           "device"_a, "means"_a, "shapes"_a, "colors"_a, "images"_a, "count"_a, "channels"_a, "width"_a,
           "height"_a, "cutoff"_a, "sigma_rho"_a, "window"_a,
           "The arrays are (images, count, ...). `shapes` holds Cholesky factors in pixels, or GSASR's form "
           "with `sigma_rho`. `cutoff` is in sigmas.")
      .def("forward_bytes", &RasterizerBinding::forward_bytes,
           "Returns the bytes of the scratch of `forward`.")
      .def("backward_bytes", &RasterizerBinding::backward_bytes,
           "Returns the bytes of the scratch of `backward`, which is 0 on CUDA.")
      .def("forward", &RasterizerBinding::forward, "scratch"_a, "image"_a, "order"_a, ReleaseGil(),
           "Writes `image` (images, height, width, channels), and saves the sorted Gaussians in `order`.")
      .def("backward", &RasterizerBinding::backward, "scratch"_a.none(), "grad_image"_a, "order"_a,
           "grad_means"_a, "grad_shapes"_a, "grad_colors"_a, ReleaseGil(),
           "Writes the three gradients, given the image's and the `order` that `forward` saved.");

  bind_fit(module);
}

}  // namespace rk::gaussians2d

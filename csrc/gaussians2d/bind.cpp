#include "core/bind.h"

#include "gaussians2d/op.h"

namespace rk::gaussians2d {
namespace {

// One call of the op. It holds its arrays, so the pointers stay good while it lives.
class Call {
 public:
  Call(const Device& device, FloatInput means, FloatInput shapes, FloatInput colors, int images, int count,
       int channels, int width, int height, float cutoff, bool sigma_rho, double window)
      : device_(device), held_{means, shapes, colors} {
    const size_t items = size_t(images) * count;
    in_ = {checked_data(means, items * 2, device, "means"),
           checked_data(shapes, items * 3, device, "shapes"),
           checked_data(colors, items * channels, device, "colors"),
           images,
           count,
           channels,
           width,
           height,
           vmin(cutoff, kWidestCutoff),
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
    void* spare = checked_data(scratch, forward_bytes(), device_, "scratch");
    float* out = checked_data(image, image_size(), device_, "picture");
    int* sorted = checked_data(order, order_size(), device_, "order");
    dispatch<Kernels>(device_, [&](auto backend) { backend.forward(in_, spare, out, sorted); });
  }

  void backward(std::optional<Workspace> scratch, FloatInput grad_image, Array<const int> order,
                Array<float> grad_means, Array<float> grad_shapes, Array<float> grad_colors) const {
    const size_t items = in_.primitives();
    void* spare = checked_scratch(scratch, backward_bytes(), device_);
    const float* grad = checked_data(grad_image, image_size(), device_, "grad_picture");
    const int* sorted = checked_data(order, order_size(), device_, "order");
    const Gradients out = {checked_data(grad_means, items * 2, device_, "grad_means"),
                           checked_data(grad_shapes, items * 3, device_, "grad_shapes"),
                           checked_data(grad_colors, items * in_.channels, device_, "grad_colors")};
    dispatch<Kernels>(device_, [&](auto backend) { backend.backward(in_, spare, grad, sorted, out); });
  }

 private:
  size_t order_size() const {
    return size_t(in_.primitives()) * (device_.is_cuda() ? kKeptOnCuda : kKeptOnCpu) + kOrderExtras;
  }
  size_t image_size() const { return in_.images * in_.pixels() * in_.channels; }

  Device device_;
  FloatInput held_[3];
  Inputs in_;
};

}  // namespace

void bind_fit(nb::module_ module);

void bind(nb::module_ module) {
  module.attr("kept_on_cpu") = kKeptOnCpu;
  module.attr("kept_on_cuda") = kKeptOnCuda;
  module.attr("order_extras") = kOrderExtras;
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Device&, FloatInput, FloatInput, FloatInput, int, int, int, int, int, float, bool,
                    double>())
      .def("forward_bytes", &Call::forward_bytes)
      .def("backward_bytes", &Call::backward_bytes)
      .def("forward", &Call::forward, ReleaseGil())
      .def("backward", &Call::backward, ReleaseGil());

  bind_fit(module);
}

}  // namespace rk::gaussians2d

#include "core/bind.h"

#include "gaussians2d/op.h"

namespace rk::gaussians2d {
namespace {

// One call of the op. It holds its arrays, so the pointers stay good while it lives.
class Call {
 public:
  Call(const Device& device, Values means, Values shapes, Values colors, int pictures, int count,
       int channels, int width, int height, float cutoff, bool sigma_rho, double window)
      : device_(device), held_{means, shapes, colors} {
    const size_t items = size_t(pictures) * count;
    in_ = {checked(means, items * 2, device, "means"),
           checked(shapes, items * 3, device, "shapes"),
           checked(colors, items * channels, device, "colors"),
           pictures,
           count,
           channels,
           width,
           height,
           lesser(cutoff, kWidestCutoff),
           sigma_rho,
           window};
  }

  size_t forward_bytes() const {
    return dispatch<Kernels>(device_, [&](auto on) { return on.forward_bytes(in_); });
  }
  size_t backward_bytes() const {
    return dispatch<Kernels>(device_, [&](auto on) { return on.backward_bytes(in_); });
  }

  void forward(Workspace scratch, Array<float> picture, Array<int> order) const {
    void* spare = checked(scratch, forward_bytes(), device_, "scratch");
    float* out = checked(picture, picture_size(), device_, "picture");
    int* sorted = checked(order, order_size(), device_, "order");
    dispatch<Kernels>(device_, [&](auto on) { on.forward(in_, spare, out, sorted); });
  }

  void backward(std::optional<Workspace> scratch, Values grad_picture, Array<const int> order,
                Array<float> grad_means, Array<float> grad_shapes, Array<float> grad_colors) const {
    const size_t items = in_.items();
    void* spare = scratch_of(scratch, backward_bytes(), device_);
    const float* grad = checked(grad_picture, picture_size(), device_, "grad_picture");
    const int* sorted = checked(order, order_size(), device_, "order");
    const Gradients out = {checked(grad_means, items * 2, device_, "grad_means"),
                           checked(grad_shapes, items * 3, device_, "grad_shapes"),
                           checked(grad_colors, items * in_.channels, device_, "grad_colors")};
    dispatch<Kernels>(device_, [&](auto on) { on.backward(in_, spare, grad, sorted, out); });
  }

 private:
  size_t order_size() const {
    return size_t(in_.items()) * (device_.is_cuda() ? kKeptOnCuda : kKeptOnCpu) + kOrderExtras;
  }
  size_t picture_size() const { return in_.pictures * in_.pixels() * in_.channels; }

  Device device_;
  Values held_[3];
  Inputs in_;
};

}  // namespace

void bind_fit(nb::module_ module);

void bind(nb::module_ module) {
  module.attr("kept_on_cpu") = kKeptOnCpu;
  module.attr("kept_on_cuda") = kKeptOnCuda;
  module.attr("order_extras") = kOrderExtras;
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Device&, Values, Values, Values, int, int, int, int, int, float, bool, double>())
      .def("forward_bytes", &Call::forward_bytes)
      .def("backward_bytes", &Call::backward_bytes)
      .def("forward", &Call::forward, WithoutGil())
      .def("backward", &Call::backward, WithoutGil());

  bind_fit(module);
}

}  // namespace rk::gaussians2d

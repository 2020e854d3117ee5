#include "core/bind.h"

#include "gaussians2d/op.h"

namespace rk::gaussians2d {
namespace {

using Values = Array<const float>;

// One call of the op. It holds its arrays, so the pointers stay good while it lives.
class Call {
 public:
  Call(const Device& device, Values means, Values shapes, Values colors, int batch, int count, int channels,
       int width, int height, float cutoff, bool sigma_rho, double window)
      : device_(device), held_{means, shapes, colors} {
    const size_t total = size_t(batch) * count;
    in_ = {checked(means, total * 2, device, "means"),
           checked(shapes, total * 3, device, "shapes"),
           checked(colors, total * channels, device, "colors"),
           batch,
           count,
           channels,
           width,
           height,
           lesser(cutoff, kWidestCutoff),
           sigma_rho,
           window};
  }

  size_t forward_bytes() const {
    return dispatch(
        device_, [&] { return cpu::forward_bytes(in_); }, [&] { return cuda::forward_bytes(in_); });
  }
  size_t backward_bytes() const { return cpu::backward_bytes(in_); }

  void forward(Workspace workspace, Array<float> picture, Array<int> order) const {
    void* work = checked(workspace, forward_bytes(), device_, "workspace");
    float* out = checked(picture, picture_size(), device_, "picture");
    int* sorted = checked(order, order_size(), device_, "order");
    dispatch(
        device_, [&] { cpu::forward(device_, in_, work, out, sorted); },
        [&] { cuda::forward(device_, in_, work, out, sorted); });
  }

  // CUDA needs no workspace.
  void backward(std::optional<Workspace> workspace, Values grad_picture, Array<const int> order,
                Array<float> grad_means, Array<float> grad_shapes, Array<float> grad_colors) const {
    const size_t total = in_.total();
    void* work =
        device_.is_cuda() ? nullptr : checked(workspace.value(), backward_bytes(), device_, "workspace");
    const float* grad = checked(grad_picture, picture_size(), device_, "grad_picture");
    const int* sorted = checked(order, order_size(), device_, "order");
    const Gradients out = {checked(grad_means, total * 2, device_, "grad_means"),
                           checked(grad_shapes, total * 3, device_, "grad_shapes"),
                           checked(grad_colors, total * in_.channels, device_, "grad_colors")};
    dispatch(
        device_, [&] { cpu::backward(device_, in_, work, grad, sorted, out); },
        [&] { cuda::backward(device_, in_, grad, sorted, out); });
  }

 private:
  size_t order_size() const {
    return size_t(in_.total()) * (device_.is_cuda() ? kKeptOnCuda : kKeptOnCpu) + kOrderExtras;
  }
  size_t picture_size() const { return in_.batch * in_.pixels() * in_.channels; }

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
      .def("backward", &Call::backward, WithoutGil(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg());

  bind_fit(module);
}

}  // namespace rk::gaussians2d

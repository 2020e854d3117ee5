// The Python bindings of SSIM and of the photometric loss.
#include "ssim/bind.h"

namespace rk::ssim {
namespace {

// One call of the SSIM op. It holds references to its input arrays.
class SsimBinding {
 public:
  SsimBinding(const Device& device, FloatInput a, FloatInput b, int images, int height, int width,
              int channels, float data_range)
      : device_(device), arrays_{a, b}, in_{{images, height, width, channels}} {
    in_.a = checked_data(a, in_.shape.values(), device, "a"),
    in_.b = checked_data(b, in_.shape.values(), device, "b");
    in_.inv_range = 1 / data_range;
  }

  double num_windows() const { return in_.shape.windows(); }

  int num_partials() const {
    return dispatch<Kernels>(device_, [&](auto backend) { return backend.num_partials(in_.shape); });
  }

  void forward(Array<float> partials) const {
    run_on<Kernels>(device_, SsimForward{in_, checked_data(partials, num_partials(), device_, "partials")});
  }

  void backward(FloatInput grad_ssim, Array<float> grad_a) const {
    run_on<Kernels>(
        device_,
        SsimBackward{in_, checked_data(grad_ssim, in_.shape.images, device_, "grad_ssim"),
                     float(1 / num_windows()), checked_data(grad_a, in_.shape.values(), device_, "grad_a")});
  }

 private:
  Device device_;
  FloatInput arrays_[2];
  ImagePair in_;
};

void loss_and_grad(const PhotometricLoss& loss, FloatInput rendered, Array<float> grad_rendered) {
  const size_t values = loss.shape().values();
  loss.loss_and_grad(checked_data(rendered, values, loss.device(), "rendered"),
                     checked_data(grad_rendered, values, loss.device(), "grad_rendered"));
}

}  // namespace

void bind(nb::module_ module) {
  using namespace nb::literals;
  module.attr("loss_unit") = PhotometricLossTask::kLossUnit;
  nb::class_<SsimBinding>(module, "Ssim", "One call of the SSIM op.")
      .def(nb::init<const Device&, FloatInput, FloatInput, int, int, int, int, float>(), "device"_a, "a"_a,
           "b"_a, "images"_a, "height"_a, "width"_a, "channels"_a, "data_range"_a,
           "Takes two batches of shape (images, height, width, channels).")
      .def("num_windows", &SsimBinding::num_windows, "Returns the windows in one image, over all channels.")
      .def("num_partials", &SsimBinding::num_partials, "Returns the number of partial sums in the batch.")
      .def("forward", &SsimBinding::forward, "partials"_a, ReleaseGil(),
           "Writes partial sums of 1 - SSIM, the same number for each image.")
      .def("backward", &SsimBinding::backward, "grad_ssim"_a, "grad_a"_a, ReleaseGil(),
           "Writes the gradient of `a`, from that of each image's mean SSIM.");
  nb::class_<PhotometricLoss>(module, "PhotometricLoss",
                              "A weighted sum of L2, L1 and 1 - SSIM against one image.")
      .def(nb::init<const Device&, PhotometricLoss::Uint8Array, std::optional<PhotometricLoss::Uint8Array>,
                    FloatInput, Array<int64_t>, float, float, float>(),
           "device"_a, "target"_a, "mask"_a.none(), "background"_a, "losses"_a, "l2"_a, "l1"_a, "ssim"_a,
           "Takes a uint8 `target`, (H, W, 3) or premultiplied (H, W, 4), and a uint8 `mask` (H, W).")
      .def("loss_and_grad", &loss_and_grad, "rendered"_a, "grad_rendered"_a, ReleaseGil(),
           "Writes the gradient (H, W, 3), and the loss and the MSE to `losses` in units of `loss_unit`.");
}

}  // namespace rk::ssim

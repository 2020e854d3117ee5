#include "ssim/bind.h"

namespace rk::ssim {
namespace {

// One call of the op, which holds its arrays.
class Call {
 public:
  Call(const Device& device, FloatInput a, FloatInput b, int images, int height, int width, int channels,
       float range)
      : device_(device), held_{a, b}, in_{{images, height, width, channels}} {
    in_.a = checked_data(a, in_.extent.values(), device, "a"),
    in_.b = checked_data(b, in_.extent.values(), device, "b");
    in_.over_range = 1 / range;
  }

  double windows() const { return in_.extent.windows(); }

  int parts() const {
    return dispatch<Kernels>(device_, [&](auto backend) { return backend.score_parts(in_.extent); });
  }

  void forward(Array<float> result) const {
    run_on<Kernels>(device_, Score{in_, checked_data(result, parts(), device_, "parts")});
  }

  void backward(FloatInput upstream, Array<float> grad_a) const {
    run_on<Kernels>(
        device_,
        ScoreGradient{in_, checked_data(upstream, in_.extent.images, device_, "upstream"),
                      float(1 / windows()), checked_data(grad_a, in_.extent.values(), device_, "grad_a")});
  }

 private:
  Device device_;
  FloatInput held_[2];
  TwoImages in_;
};

void compare(const Photo& photo, FloatInput drawn, Array<float> gradient) {
  const size_t values = photo.extent().values();
  photo.compare(checked_data(drawn, values, photo.device(), "drawn"),
                checked_data(gradient, values, photo.device(), "gradient"));
}

}  // namespace

void bind(nb::module_ module) {
  module.attr("error_unit") = PhotoLoss::kErrorUnit;
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Device&, FloatInput, FloatInput, int, int, int, int, float>())
      .def("windows", &Call::windows)
      .def("parts", &Call::parts)
      .def("forward", &Call::forward, ReleaseGil())
      .def("backward", &Call::backward, ReleaseGil());
  nb::class_<Photo>(module, "Photo")
      .def(nb::init<const Device&, Photo::Levels, std::optional<Photo::Levels>, FloatInput, Array<int64_t>,
                    float, float, float>())
      .def("compare", &compare, ReleaseGil());
}

}  // namespace rk::ssim

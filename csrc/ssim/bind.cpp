#include "ssim/bind.h"

namespace rk::ssim {
namespace {

// One call of the op, which holds its arrays.
class Call {
 public:
  Call(const Device& device, Values a, Values b, int pictures, int height, int width, int channels,
       float range)
      : device_(device), held_{a, b}, in_{{pictures, height, width, channels}} {
    in_.a = checked(a, in_.extent.values(), device, "a"),
    in_.b = checked(b, in_.extent.values(), device, "b");
    in_.over_range = 1 / range;
  }

  double windows() const { return in_.extent.windows(); }

  int parts() const {
    return dispatch<Kernels>(device_, [&](auto on) { return on.score_parts(in_.extent); });
  }

  void forward(Array<float> result) const {
    run_on<Kernels>(device_, Score{in_, checked(result, parts(), device_, "parts")});
  }

  void backward(Values upstream, Array<float> grad_a) const {
    run_on<Kernels>(device_, ScoreGradient{in_, checked(upstream, in_.extent.pictures, device_, "upstream"),
                                           float(1 / windows()),
                                           checked(grad_a, in_.extent.values(), device_, "grad_a")});
  }

 private:
  Device device_;
  Values held_[2];
  TwoPictures in_;
};

void compare(const Photo& photo, Values drawn, Array<float> gradient) {
  const size_t values = photo.extent().values();
  photo.compare(checked(drawn, values, photo.device(), "drawn"),
                checked(gradient, values, photo.device(), "gradient"));
}

}  // namespace

void bind(nb::module_ module) {
  module.attr("error_unit") = PhotoLoss::kErrorUnit;
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Device&, Values, Values, int, int, int, int, float>())
      .def("windows", &Call::windows)
      .def("parts", &Call::parts)
      .def("forward", &Call::forward, WithoutGil())
      .def("backward", &Call::backward, WithoutGil());
  nb::class_<Photo>(module, "Photo")
      .def(nb::init<const Device&, Photo::Levels, std::optional<Photo::Levels>, Values, Array<int64_t>, float,
                    float, float>())
      .def("compare", &compare, WithoutGil());
}

}  // namespace rk::ssim

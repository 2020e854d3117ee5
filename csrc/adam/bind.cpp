#include "core/bind.h"

#include <nanobind/stl/array.h>

#include "adam/math.h"

namespace rk::adam {
namespace {

// It holds its arrays, so the pointers stay good while it lives.
class Adam {
 public:
  // `state` is the values, the means and the squares. `gradient` is one float longer, and that one is `skip`.
  Adam(const Device& device, Array<float> state, FloatInput gradient, Array<int> taken, float gradient_scale,
       float beta1, float beta2)
      : state_(state), gradient_(gradient), taken_(taken), size_(state.size() / 3) {
    float* values = checked_data(state, 0, device, "state");
    const float* slopes = checked_data(gradient, size_ + 1, device, "gradient");
    step_ = {{values, values + size_, values + 2 * size_, slopes, slopes + size_,
              checked_data(taken, 1, device, "taken"), gradient_scale, beta1, beta2}};
  }

  void add_field(size_t end, int space, std::array<float, kRatePeriod> rates, float decay, float low,
                 float high, float penalty) {
    if (step_.count == kMaxFields || end > size_ || end % kAlignment || size_ % kAlignment) {
      throw std::invalid_argument("a field does not fit the state");
    }
    decays_[step_.count] = decay;
    step_.fields[step_.count++] = {end, Space(space), {rates[0], rates[1], rates[2], rates[3]},
                                   low, high,         penalty};
  }

  // A field's rates are multiplied by `gain` to the power of its decay. Steps are numbered from 1.
  Step plan(int64_t number, double gain) const {
    Step step = step_;
    const double correction =
        std::sqrt(1 - std::pow(step.beta2, number)) / (1 - std::pow(step.beta1, number));
    for (int index = 0; index < step.count; ++index) {
      for (float& rate : step.fields[index].rates) rate *= float(correction * std::pow(gain, decays_[index]));
    }
    return step;
  }

 private:
  Array<float> state_;
  FloatInput gradient_;
  Array<int> taken_;
  size_t size_;
  Step step_;
  float decays_[kMaxFields];
};

void take(const Step& step, const Device& device) {
  if (step.count) run_on<Kernels>(device, step);
}

}  // namespace

void bind(nb::module_ module) {
  module.attr("alignment") = kAlignment;
  module.attr("rate_period") = kRatePeriod;
  nb::class_<Adam>(module, "Adam")
      .def(nb::init<const Device&, Array<float>, FloatInput, Array<int>, float, float, float>())
      .def("add_field", &Adam::add_field)
      .def("plan", &Adam::plan, nb::keep_alive<0, 1>());
  nb::class_<Step>(module, "Step").def("take", take, ReleaseGil());
}

}  // namespace rk::adam

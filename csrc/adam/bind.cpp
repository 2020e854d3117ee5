// Python bindings of the fused Adam optimiser.
#include "core/bind.h"

#include <nanobind/stl/array.h>

#include "adam/math.h"

namespace rk::adam {
namespace {

using namespace nb::literals;

// The optimiser. It keeps its arrays alive, so the pointers stay valid.
class Adam {
 public:
  // `state` is the parameters, exp_avg and exp_avg_sq. `grads` has one more float than the parameters, and
  // that one is `skip`.
  Adam(const Device& device, Array<float> state, FloatInput grads, Array<int> steps_taken, float grad_scale,
       float beta1, float beta2)
      : state_(state), grads_(grads), steps_taken_(steps_taken), size_(state.size() / 3) {
    float* params = checked_data(state, 0, device, "state");
    const float* grad_data = checked_data(grads, size_ + 1, device, "grads");
    step_ = {{params, params + size_, params + 2 * size_, grad_data, grad_data + size_,
              checked_data(steps_taken, 1, device, "steps_taken"), grad_scale, beta1, beta2}};
  }

  void add_param_group(size_t end, int activation, std::array<float, kLrPeriod> lrs, float lr_exponent,
                       float min_value, float max_value, float l1_weight) {
    if (step_.num_groups == kMaxGroups || end > size_ || end % kAlignment || size_ % kAlignment) {
      throw std::invalid_argument("a parameter group does not fit the state");
    }
    lr_exponents_[step_.num_groups] = lr_exponent;
    step_.groups[step_.num_groups++] = {
        end, Activation(activation), {lrs[0], lrs[1], lrs[2], lrs[3]}, min_value, max_value, l1_weight};
  }

  // A group's learning rates are multiplied by `lr_scale` to the power of its `lr_exponent`. Steps are
  // numbered from 1.
  Step prepare_step(int64_t step_number, double lr_scale) const {
    Step step = step_;
    const double bias_correction =
        std::sqrt(1 - std::pow(step.beta2, step_number)) / (1 - std::pow(step.beta1, step_number));
    for (int index = 0; index < step.num_groups; ++index) {
      for (float& lr : step.groups[index].lrs)
        lr *= float(bias_correction * std::pow(lr_scale, lr_exponents_[index]));
    }
    return step;
  }

 private:
  Array<float> state_;
  FloatInput grads_;
  Array<int> steps_taken_;
  size_t size_;
  Step step_;
  float lr_exponents_[kMaxGroups];
};

void apply(const Step& step, const Device& device) {
  if (step.num_groups) run_on<Kernels>(device, step);
}

}  // namespace

void bind(nb::module_ module) {
  module.attr("alignment") = kAlignment;
  module.attr("lr_period") = kLrPeriod;
  nb::class_<Adam>(module, "Adam", "Fused Adam over the parameter groups of one flat buffer.")
      .def(nb::init<const Device&, Array<float>, FloatInput, Array<int>, float, float, float>(), "device"_a,
           "state"_a, "grads"_a, "steps_taken"_a, "grad_scale"_a, "beta1"_a, "beta2"_a,
           "`state` is (3, size): parameters, exp_avg, exp_avg_sq. `grads` is (size + 1,), and a nonzero "
           "last float skips the step.")
      .def("add_param_group", &Adam::add_param_group, "end"_a, "activation"_a, "lrs"_a, "lr_exponent"_a,
           "min_value"_a, "max_value"_a, "l1_weight"_a,
           "Adds the floats up to `end` as a group. `activation` is 0 for none, 1 for exp and 2 for sigmoid; "
           "`lrs` repeat every `lr_period` floats.")
      .def("prepare_step", &Adam::prepare_step, "step_number"_a, "lr_scale"_a, nb::keep_alive<0, 1>(),
           "Returns a step, numbered from 1, with each group's learning rates times `lr_scale ** "
           "lr_exponent`.");
  nb::class_<Step>(module, "Step", "One Adam step, with its learning rates and bias correction fixed.")
      .def("apply", apply, "device"_a, ReleaseGil(),
           "Updates the parameters and moments in place, unless the skip flag is set.");
}

}  // namespace rk::adam

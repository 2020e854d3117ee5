// Python bindings of the fused Adam optimiser.
#include "core/bind.h"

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
       float beta1, float beta2, float epsilon)
      : device_(device), state_(state), grads_(grads), steps_taken_(steps_taken), size_(state.size() / 3) {
    float* params = checked_data(state, 0, device, "state");
    const float* grad_data = checked_data(grads, size_ + 1, device, "grads");
    step_.state = {params,
                   params + size_,
                   params + 2 * size_,
                   grad_data,
                   grad_data + size_,
                   checked_data(steps_taken, 1, device, "steps_taken"),
                   grad_scale,
                   beta1,
                   beta2,
                   epsilon};
  }

  void add_param_group(size_t end, int activation, bool sparse, float lr, float lr_final_factor,
                       OptionalInput lr_scales, OptionalInput min_values, float min_value, float max_value,
                       float l1_weight, float smooth_l1_weight) {
    const size_t begin = step_.groups.empty() ? 0 : step_.groups.back().end;
    if (end < begin || end > size_ || end % kAlignment || size_ % kAlignment) {
      throw std::invalid_argument("a parameter group does not fit the state");
    }
    step_.groups.push_back({begin, end, checked_data(lr_scales, end - begin, device_, "lr_scales"),
                            checked_data(min_values, end - begin, device_, "min_values"),
                            Activation(activation), sparse, lr, min_value, max_value, l1_weight,
                            smooth_l1_weight});
    lr_final_factors_.push_back(lr_final_factor), keep_alive_.push_back(lr_scales),
        keep_alive_.push_back(min_values);
  }

  // Steps are numbered from 1.
  Step prepare_step(int64_t step_number, double lr_scale, double progress) const {
    Step step = step_;
    const double bias_correction = std::sqrt(1 - std::pow(step.state.beta2, step_number)) /
                                   (1 - std::pow(step.state.beta1, step_number));
    for (size_t index = 0; index < step.groups.size(); ++index) {
      step.groups[index].lr *=
          float(bias_correction * lr_scale * std::pow(lr_final_factors_[index], progress));
    }
    return step;
  }

 private:
  Device device_;
  Array<float> state_;
  FloatInput grads_;
  Array<int> steps_taken_;
  size_t size_;
  Step step_;
  std::vector<double> lr_final_factors_;
  std::vector<OptionalInput> keep_alive_;
};

// Launches the kernel once for each batch of adjacent groups. Only the first launch counts the step.
void apply(const Step& step, const Device& device) {
  GroupBatch batch = {step.state};
  for (const ParamGroup& group : step.groups) {
    if (batch.num_groups == GroupBatch::kCapacity || (batch.num_groups && batch.end() != group.begin)) {
      run_on<Kernels>(device, batch);
      batch.num_groups = 0, batch.steps_taken = nullptr;
    }
    batch.groups[batch.num_groups++] = group;
  }
  if (batch.num_groups) run_on<Kernels>(device, batch);
}

void selective_step(const Device& device, Array<float> params, FloatInput grads, Array<float> exp_avg,
                    Array<float> exp_avg_sq, Array<const uint8_t> visible, float lr, float beta1, float beta2,
                    float epsilon) {
  const size_t size = params.size(), rows = visible.size();
  if (size == 0) return;
  if (rows == 0 || size % rows || rows > INT32_MAX)
    throw std::invalid_argument("visible: needs a flag a row");
  const AdamState state = {.params = checked_data(params, size, device, "params"),
                           .exp_avg = checked_data(exp_avg, size, device, "exp_avg"),
                           .exp_avg_sq = checked_data(exp_avg_sq, size, device, "exp_avg_sq"),
                           .grads = checked_data(grads, size, device, "grads"),
                           .grad_scale = 1.f,
                           .beta1 = beta1,
                           .beta2 = beta2,
                           .epsilon = epsilon};
  run_on<Kernels>(device, SelectiveStep{state, checked_data(visible, rows, device, "visible"), int(rows),
                                        size / rows, lr});
}

}  // namespace

void bind(nb::module_ module) {
  module.attr("alignment") = kAlignment;
  nb::class_<Adam>(module, "Adam", "Fused Adam over the parameter groups of one flat buffer.")
      .def(nb::init<const Device&, Array<float>, FloatInput, Array<int>, float, float, float, float>(),
           "device"_a, "state"_a, "grads"_a, "steps_taken"_a, "grad_scale"_a, "beta1"_a, "beta2"_a,
           "epsilon"_a,
           "`state` is (3, size): parameters, exp_avg, exp_avg_sq. `grads` is (size + 1,), and a nonzero "
           "last float skips the step.")
      .def("add_param_group", &Adam::add_param_group, "end"_a, "activation"_a, "sparse"_a, "lr"_a,
           "lr_final_factor"_a, "lr_scales"_a.none(), "min_values"_a.none(), "min_value"_a, "max_value"_a,
           "l1_weight"_a, "smooth_l1_weight"_a,
           "Adds the floats up to `end` as a group. `activation` is 0 for none, 1 for exp and 2 for sigmoid. "
           "`lr_scales` and `min_values` have a factor on `lr` and a lower bound for each float, and are "
           "read at every step.")
      .def("prepare_step", &Adam::prepare_step, "step_number"_a, "lr_scale"_a, "progress"_a,
           nb::keep_alive<0, 1>(),
           "Returns a step, numbered from 1, with each group's learning rate times `lr_scale * "
           "lr_final_factor ** progress`.");
  nb::class_<Step>(module, "Step", "One Adam step, with its learning rates and bias correction fixed.")
      .def("apply", apply, "device"_a, ReleaseGil(),
           "Updates the parameters and moments in place, unless the skip flag is set.");
  module.def("selective_step", selective_step, "device"_a, "params"_a, "grads"_a, "exp_avg"_a, "exp_avg_sq"_a,
             "visible"_a, "lr"_a, "beta1"_a, "beta2"_a, "epsilon"_a, ReleaseGil(),
             "Updates the rows that are `visible` and their moments in place, without bias correction.");
}

}  // namespace rk::adam

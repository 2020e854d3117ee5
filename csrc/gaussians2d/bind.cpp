#include "core/bind.h"

#include <nanobind/stl/optional.h>

#include <climits>

#include "gaussians2d/fit.h"
#include "gaussians2d/op.h"

namespace rk::gaussians2d {
namespace {

using namespace nb::literals;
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
        device_, [&] { return cpu::forward_bytes(in_); }, [&] { return cuda::forward_bytes(device_, in_); });
  }
  size_t backward_bytes() const { return cpu::backward_bytes(in_); }

  void forward(Workspace workspace, Array<float> picture, Array<int> order) const {
    void* work = checked(workspace, forward_bytes(), device_, "workspace");
    float* out = checked(picture, picture_size(), device_, "picture");
    int* sorted = checked(order, in_.total() + kOrderExtras, device_, "order");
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
    const int* sorted = checked(order, total + kOrderExtras, device_, "order");
    const Gradients out = {checked(grad_means, total * 2, device_, "grad_means"),
                           checked(grad_shapes, total * 3, device_, "grad_shapes"),
                           checked(grad_colors, total * in_.channels, device_, "grad_colors")};
    dispatch(
        device_, [&] { cpu::backward(device_, in_, work, grad, sorted, out); },
        [&] { cuda::backward(device_, in_, grad, sorted, out); });
  }

 private:
  size_t picture_size() const { return in_.batch * in_.pixels() * in_.channels; }

  Device device_;
  Values held_[3];
  Inputs in_;
};

// A Fitter, with the arrays that it points into.
class Fit {
 public:
  Fit(const Device& device, Values target, std::optional<Values> weights, bool deep,
      const FitSettings& settings, int capacity)
      : values_(target), weights_(weights), settings_(settings), capacity_(capacity) {
    if (target.ndim() != 3 || target.shape(0) > kChannelGroup || target.size() == 0 ||
        target.shape(1) * target.shape(2) > INT_MAX) {
      throw std::invalid_argument("target: expected (1 to 4 channels, height, width), under 2^31 pixels");
    }
    target_ = {checked(target, 0, device, "target"),
               weights ? checked(*weights, target.shape(1) * target.shape(2), device, "weights") : nullptr,
               int(target.shape(0)),
               int(target.shape(2)),
               int(target.shape(1)),
               deep};
  }

  size_t workspace_bytes(const Device& device) const {
    Arena arena;
    make(device, arena);
    return arena.used();
  }

  void load(const Device& device, Workspace workspace, Array<float> gaussians, Array<float> moments,
            Array<int> size_classes, int step) {
    const size_t count = size_classes.size(), values = count * (kColor + target_.channels);
    if (count > size_t(capacity_)) throw std::invalid_argument("more Gaussians than the fit has room for");
    Arena arena(checked(workspace, workspace_bytes(device), device, "workspace"));
    const FitState state = {checked(gaussians, values, device, "gaussians"),
                            checked(moments, 2 * values, device, "moments"),
                            checked(size_classes, count, device, "size_classes"), int(count), step};
    workspace_ = workspace, gaussians_ = gaussians, moments_ = moments, size_classes_ = size_classes;
    fitter_ = make(device, arena);
    const nb::gil_scoped_release unlocked;
    fitter_->load(device, state);
  }

  void advance(const Device& device, nb::ndarray<const float, nb::c_contig, nb::device::cpu> gains) {
    loaded().advance(device, gains.data(), int(gains.size()));
  }

  void residual(const Device& device, Array<float> out) {
    loaded().residual(device, checked(out, values_.size(), device, "out"));
  }

 private:
  std::unique_ptr<Fitter> make(const Device& device, Arena& arena) const {
    return dispatch(
        device, [&] { return cpu::make_fitter(arena, target_, settings_, capacity_); },
        [&] { return cuda::make_fitter(device, arena, target_, settings_, capacity_); });
  }

  Fitter& loaded() {
    if (!fitter_) throw std::logic_error("load() comes first");
    return *fitter_;
  }

  Values values_;
  std::optional<Values> weights_;
  Workspace workspace_;
  Array<float> gaussians_, moments_;
  Array<int> size_classes_;
  FitTarget target_;
  FitSettings settings_;
  int capacity_;
  std::unique_ptr<Fitter> fitter_;
};

}  // namespace

void bind(nb::module_ module) {
  module.attr("order_extras") = kOrderExtras;
  module.attr("scale_per_color") = kScalePerColor;
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Device&, Values, Values, Values, int, int, int, int, int, float, bool, double>())
      .def("forward_bytes", &Call::forward_bytes)
      .def("backward_bytes", &Call::backward_bytes)
      .def("forward", &Call::forward, WithoutGil())
      .def("backward", &Call::backward, WithoutGil(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg());

  nb::class_<FitSettings>(module, "FitSettings")
      .def(nb::init<float, float, float, float, float, float, float, float, float, float>(), "shift_rate"_a,
           "shape_rate"_a, "luma_rate"_a, "chroma_rate"_a, "least_color_scale"_a, "beta1"_a, "beta2"_a,
           "min_sigma"_a, "max_sigma"_a, "cutoff"_a);
  nb::class_<Fit>(module, "Fit")
      .def(nb::init<const Device&, Values, std::optional<Values>, bool, const FitSettings&, int>(),
           "device"_a, "target"_a, "weights"_a.none(), "deep"_a, "settings"_a, "capacity"_a)
      .def("workspace_bytes", &Fit::workspace_bytes)
      .def("load", &Fit::load)
      .def("advance", &Fit::advance, WithoutGil())
      .def("residual", &Fit::residual, WithoutGil());
}

}  // namespace rk::gaussians2d

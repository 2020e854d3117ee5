// The Python bindings of the surface loss.
#include "surface_loss/bind.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace rk::surface_loss {
namespace {

GrayView checked_view(const SurfaceLoss::View& view, const Device& device) {
  const auto& [gray, viewmat, intrinsics, camera_model] = view;
  if (gray.ndim() != 2 || gray.size() == 0) throw std::invalid_argument("gray: expected (H, W)");
  return {checked_data(gray, 1, device, "gray"), checked_cameras(viewmat, intrinsics, 1, int(gray.shape(1)),
                                                                 int(gray.shape(0)), camera_model, device)};
}

size_t scratch_bytes(const SurfaceLoss& loss) { return arena_bytes<Scratch>(loss.pixels()); }

void loss_and_grad(const SurfaceLoss& loss, FloatInput surface, FloatInput alpha, Array<float> grad,
                   Workspace scratch) {
  const Device& device = loss.device();
  const size_t floats = loss.pixels() * sizeof(SurfacePixel) / sizeof(float);
  loss.loss_and_grad(reinterpret_cast<const SurfacePixel*>(checked_data(surface, floats, device, "surface")),
                     checked_data(alpha, loss.pixels(), device, "alpha"),
                     reinterpret_cast<SurfacePixel*>(checked_data(grad, floats, device, "grad")),
                     checked_data(scratch, scratch_bytes(loss), device, "scratch"));
}

}  // namespace

SurfaceLoss::SurfaceLoss(const Device& device, std::vector<View> views, int patch_stride, int patch_offset,
                         OptionalInput depth_prior, int depth_kind, float scene_scale,
                         OptionalInput normal_prior, Array<int64_t> loss, float normal_consistency,
                         float patch_consistency, float depth, float normal)
    : device_(device), views_(std::move(views)), priors_{depth_prior, normal_prior}, loss_(loss), task_{} {
  if (views_.empty() || views_.size() > 1 + kMaxNeighbors)
    throw std::invalid_argument("views: too few or too many");
  if (patch_stride < 1 || patch_offset < 0 || patch_offset >= patch_stride * patch_stride) {
    throw std::invalid_argument("patch_offset: is outside the cell");
  }
  task_.view = checked_view(views_[0], device);
  for (size_t k = 1; k < views_.size(); ++k)
    task_.neighbors[task_.num_neighbors++] = checked_view(views_[k], device);
  task_.patch_stride = patch_stride, task_.patch_offset = patch_offset;
  task_.depth_prior = checked_data(depth_prior, pixels(), device, "depth_prior");
  task_.normal_prior = checked_data(normal_prior, 3 * pixels(), device, "normal_prior");
  task_.depth_kind = DepthKind(depth_kind), task_.scene_scale = scene_scale;
  task_.weights = {normal_consistency, patch_consistency, depth, normal};
  task_.loss = checked_data(loss, 1, device, "loss");
}

void SurfaceLoss::loss_and_grad(const SurfacePixel* surface, const float* alpha, SurfacePixel* grad,
                                void* scratch) const {
  Task task = task_;
  task.surface = surface, task.alpha = alpha, task.grad = grad;
  Arena arena(scratch);
  const Scratch arrays(arena, pixels());
  dispatch<Kernels>(device_, [&](auto backend) { backend.run(task, arrays); });
}

void bind(nb::module_ module) {
  using namespace nb::literals;
  nb::class_<SurfaceLoss>(module, "SurfaceLoss", "The losses on one view's rendered normals and depth.")
      .def(nb::init<const Device&, std::vector<SurfaceLoss::View>, int, int, OptionalInput, int, float,
                    OptionalInput, Array<int64_t>, float, float, float, float>(),
           "device"_a, "views"_a, "patch_stride"_a, "patch_offset"_a, "depth_prior"_a.none(), "depth_kind"_a,
           "scene_scale"_a, "normal_prior"_a.none(), "loss"_a, "normal_consistency"_a, "patch_consistency"_a,
           "depth"_a, "normal"_a,
           "`views` are the view and then its neighbours, each as int16 grey levels, a view matrix, K and a "
           "camera model. The last four are weights.")
      .def("scratch_bytes", scratch_bytes, "Returns the bytes of the scratch of `loss_and_grad`.")
      .def("loss_and_grad", loss_and_grad, "surface"_a, "alpha"_a, "grad"_a, "scratch"_a, ReleaseGil(),
           "Adds to `loss`, and writes the gradient of `surface`: (H, W, 4), normals and then depth.");
}

}  // namespace rk::surface_loss

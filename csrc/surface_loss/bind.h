// The surface loss of one view, for use alone or within a fused training step.
#pragma once

#include <tuple>
#include <vector>

#include "core/bind.h"
#include "surface_loss/task.h"

namespace rk::surface_loss {

// A view with its priors, its neighbours and the terms' weights. It keeps its arrays alive, so the pointers
// stay valid.
class SurfaceLoss {
 public:
  // A GrayView: the grey image, the view matrix, K and the camera model.
  using View = std::tuple<Array<const int16_t>, FloatInput, FloatInput, int>;

  SurfaceLoss(const Device& device, std::vector<View> views, int patch_stride, int patch_offset,
              OptionalInput depth_prior, int depth_kind, float scene_scale, OptionalInput normal_prior,
              Array<int64_t> loss, float normal_consistency, float patch_consistency, float depth,
              float normal);

  const Device& device() const { return device_; }
  size_t pixels() const { return task_.pixels(); }
  bool has_size(int width, int height) const {
    return width == task_.view.width() && height == task_.view.height();
  }

  // Adds to `loss`, and writes the gradient of `surface`. `scratch` has the bytes of a Scratch.
  void loss_and_grad(const SurfacePixel* surface, const float* alpha, SurfacePixel* grad,
                     void* scratch) const;

 private:
  Device device_;
  std::vector<View> views_;
  OptionalInput priors_[2];
  Array<int64_t> loss_;
  Task task_;
};

}  // namespace rk::surface_loss

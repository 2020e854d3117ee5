// The photometric loss against one target image, for use alone or within a fused training step.
#pragma once

#include "core/bind.h"
#include "ssim/tasks.h"

namespace rk::ssim {

// A target image with the loss's weights. It holds references to its arrays, so the pointers stay valid while
// it lives.
class PhotometricLoss {
 public:
  using Uint8Array = Array<const uint8_t>;

  PhotometricLoss(const Device& device, Uint8Array target, std::optional<Uint8Array> mask,
                  FloatInput background, Array<int64_t> losses, float l2, float l1, float ssim)
      : device_(device),
        target_(target),
        mask_(mask),
        background_(background),
        losses_(losses),
        loss_{checked_shape(target)} {
    const ImageShape& shape = loss_.shape;
    loss_.target_channels = int(target.shape(2));
    loss_.target = checked_data(target, shape.values(), device, "target");
    loss_.mask = checked_data(mask, shape.pixels(), device, "mask");
    loss_.background = checked_data(background, PhotometricLossTask::kColors, device, "background");
    loss_.losses = checked_data(losses, PhotometricLossTask::kLosses, device, "losses");
    loss_.inv_values = 1.f / shape.values();
    loss_.weights = {l2 * loss_.inv_values, l1 * loss_.inv_values, float(ssim / shape.windows())};
  }

  const Device& device() const { return device_; }
  const ImageShape& shape() const { return loss_.shape; }
  const float* background() const { return loss_.background; }

  // Writes `losses`, and the loss's gradient with respect to `rendered` (H, W, 3).
  void loss_and_grad(const float* rendered, float* gradient) const {
    PhotometricLossTask loss = loss_;
    loss.rendered = rendered, loss.gradient = gradient;
    run_on<Kernels>(device_, loss);
  }

 private:
  static ImageShape checked_shape(const Uint8Array& target) {
    if (target.ndim() != 3) throw std::invalid_argument("target:  expected (H, W, C)");
    return {1, int(target.shape(0)), int(target.shape(1)), PhotometricLossTask::kColors};
  }

  Device device_;
  Uint8Array target_;
  std::optional<Uint8Array> mask_;
  FloatInput background_;
  Array<int64_t> losses_;
  PhotometricLossTask loss_;
};

}  // namespace rk::ssim

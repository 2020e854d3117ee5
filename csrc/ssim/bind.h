// A photo as Python hands it over, for the loss alone or within a whole native step.
#pragma once

#include "core/bind.h"
#include "ssim/tasks.h"

namespace rk::ssim {

// It holds its arrays, so the pointers stay good while it lives.
class Photo {
 public:
  using Levels = Array<const uint8_t>;

  Photo(const Device& device, Levels levels, std::optional<Levels> mask, FloatInput background,
        Array<int64_t> errors, float l2, float l1, float ssim)
      : device_(device),
        levels_(levels),
        mask_(mask),
        background_(background),
        errors_(errors),
        loss_{extent_of(levels)} {
    const Extent& extent = loss_.extent;
    loss_.photo_channels = int(levels.shape(2));
    loss_.levels = checked_data(levels, extent.values(), device, "levels");
    loss_.mask = checked_data(mask, extent.pixels(), device, "mask");
    loss_.background = checked_data(background, PhotoLoss::kColors, device, "background");
    loss_.errors = checked_data(errors, PhotoLoss::kErrors, device, "errors");
    loss_.per_value = 1.f / extent.values();
    loss_.weights = {l2 * loss_.per_value, l1 * loss_.per_value, float(ssim / extent.windows())};
  }

  const Device& device() const { return device_; }
  const Extent& extent() const { return loss_.extent; }
  const float* background() const { return loss_.background; }

  void compare(const float* drawn, float* gradient) const {
    PhotoLoss loss = loss_;
    loss.drawn = drawn, loss.gradient = gradient;
    run_on<Kernels>(device_, loss);
  }

 private:
  static Extent extent_of(const Levels& levels) {
    if (levels.ndim() != 3) throw std::invalid_argument("levels: expected (H, W, C)");
    return {1, int(levels.shape(0)), int(levels.shape(1)), PhotoLoss::kColors};
  }

  Device device_;
  Levels levels_;
  std::optional<Levels> mask_;
  FloatInput background_;
  Array<int64_t> errors_;
  PhotoLoss loss_;
};

}  // namespace rk::ssim

// The shape of a batch of images, each with `count` primitives of its own. Primitives and pixels are indexed
// across the whole batch.
#pragma once

#include "core/common.h"

namespace rk {

struct ImageBatchShape {
  int images, count, width, height;

  RK_HD int primitives() const { return images * count; }
  RK_HD size_t pixels() const { return size_t(images) * width * height; }
  RK_HD PixelBox bounds() const { return PixelBox::from_size(width, height); }
  RK_HD size_t pixel(int image, int x, int y) const {
    return size_t(unsigned(image * height + y)) * unsigned(width) + unsigned(x);  // one widening product
  }
  RK_HD int image_index(int primitive) const { return images > 1 ? primitive / count : 0; }
};

}  // namespace rk

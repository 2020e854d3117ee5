// A batch of pictures, each with `count` items of its own. Items and pixels are numbered through the batch.
#pragma once

#include "core/common.h"

namespace rk {

struct Canvas {
  int pictures, count, width, height;

  RK_HD int items() const { return pictures * count; }
  RK_HD size_t pixels() const { return size_t(pictures) * width * height; }
  RK_HD Box picture() const { return Box::of_size(width, height); }
  RK_HD size_t pixel(int picture, int x, int y) const {
    return size_t(unsigned(picture * height + y)) * unsigned(width) + unsigned(x);  // one widening product
  }
  RK_HD int picture_of(int item) const { return pictures > 1 ? item / count : 0; }
};

}  // namespace rk

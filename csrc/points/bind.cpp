// The Python binding of the point rasteriser.
#include "unsorted_raster/bind.h"

#include "points/settings.h"

namespace rk::points {

void bind(nb::module_ module) {
  using namespace nb::literals;
  unsorted_raster::RasterizerBinding<Settings, float>::bind(
      module, "One call of the point rasteriser. Radii are in pixels.", "mode"_a);
}

}  // namespace rk::points

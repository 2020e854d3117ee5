// The Python binding of the sphere renderer.
#include "unsorted_raster/bind.h"

#include "spheres/settings.h"

namespace rk::spheres {

void bind(nb::module_ module) {
  using namespace nb::literals;
  unsorted_raster::RasterizerBinding<Settings, float, float, float>::bind(
      module, "One call of the sphere renderer. Radii are in world units.", "gamma"_a, "background_depth"_a,
      "true_outlines"_a);
}

}  // namespace rk::spheres

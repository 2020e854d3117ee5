#include "unsorted_raster/bind.h"

#include "spheres/settings.h"

namespace rk::spheres {

void bind(nb::module_ module) { unsorted_raster::Call<Settings, float, float, float>::bind(module); }

}  // namespace rk::spheres

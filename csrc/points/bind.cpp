#include "unsorted_raster/bind.h"

#include "points/settings.h"

namespace rk::points {

void bind(nb::module_ module) { unsorted_raster::Call<Settings, float>::bind(module); }

}  // namespace rk::points

#include "surfaces/bind.h"

#include "points/settings.h"

namespace rk::points {

void bind(nb::module_ module) { surfaces::Call<Settings, float>::bind(module); }

}  // namespace rk::points

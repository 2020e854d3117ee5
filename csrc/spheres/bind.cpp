#include "surfaces/bind.h"

#include "spheres/settings.h"

namespace rk::spheres {

void bind(nb::module_ module) { surfaces::Call<Settings, float, float, float>::bind(module); }

}  // namespace rk::spheres

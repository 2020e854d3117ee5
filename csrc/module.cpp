// The extension module: its build information, and a submodule for each family of kernels.
#include "core/bind.h"
#include "core/threads.h"
#include "core/tile_binning.h"

namespace rk::adam {
void bind(nb::module_ module);
}
namespace rk::gaussians2d {
void bind(nb::module_ module);
}
namespace rk::gaussians3d {
void bind(nb::module_ module);
}
namespace rk::hashgrid {
void bind(nb::module_ module);
}
namespace rk::mvp {
void bind(nb::module_ module);
}
namespace rk::points {
void bind(nb::module_ module);
}
namespace rk::spheres {
void bind(nb::module_ module);
}
namespace rk::ssim {
void bind(nb::module_ module);
}
namespace rk::sampling {
void bind(nb::module_ module);
}
namespace rk::pointops {
void bind(nb::module_ module);
}

NB_MODULE(_native, module) {
  using namespace rk;
  nb::set_leak_warnings(false);  // an object that a traceback holds until exit is no leak
  module.attr("cuda_version") = RK_CUDA_VERSION;
  module.attr("cuda_architectures") = RK_CUDA_ARCHITECTURES;
  module.attr("simd") = uses_avx2() ? "AVX2" : "portable";
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
  module.attr("tile_width") = kTileWidth;
  module.attr("tile_height") = kTileHeight;
  module.attr("most_tiles") = kMaxTiles;
  module.attr("most_pairs") = kMaxIsects;
  nb::class_<Device>(module, "Device").def(nb::init<int, uintptr_t, int, bool>());

  adam::bind(module.def_submodule("adam"));
  gaussians2d::bind(module.def_submodule("gaussians2d"));
  gaussians3d::bind(module.def_submodule("gaussians3d"));
  hashgrid::bind(module.def_submodule("hashgrid"));
  mvp::bind(module.def_submodule("mvp"));
  sampling::bind(module.def_submodule("placement"));
  pointops::bind(module.def_submodule("pointops"));
  points::bind(module.def_submodule("points"));
  spheres::bind(module.def_submodule("spheres"));
  ssim::bind(module.def_submodule("ssim"));
}

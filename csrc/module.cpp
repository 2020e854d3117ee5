// The extension module: its build information, and a submodule for each family of kernels.
#include "core/bind.h"
#include "core/threads.h"
#include "core/tile_binning.h"

namespace rk::adam {
void bind(nb::module_ module);
}
namespace rk::codec {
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
namespace rk::surface_loss {
void bind(nb::module_ module);
}
namespace rk::tsdf {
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
  using namespace nb::literals;
  module.doc() = "renderkit's CPU and CUDA kernels. Arrays are contiguous, and the caller allocates them.";
  nb::set_leak_warnings(false);  // an object that a traceback holds until exit is no leak
  module.attr("cuda_version") = RK_CUDA_VERSION;
  module.attr("cuda_architectures") = RK_CUDA_ARCHITECTURES;
  module.attr("simd") = uses_avx512() ? "AVX-512" : uses_avx2() ? "AVX2" : "portable";
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
  module.attr("tile_width") = kTileWidth;
  module.attr("tile_height") = kTileHeight;
  module.attr("max_tiles") = kMaxTiles;
  module.attr("max_isects") = kMaxIsects;
  nb::class_<Device>(module, "Device", "The launch context of a call: where and how it runs.")
      .def(nb::init<int, uintptr_t, int, bool>(), "cuda_index"_a, "stream"_a, "threads"_a, "deterministic"_a,
           "`cuda_index` is negative for the CPU, `stream` is a cudaStream_t, and `threads` are the CPU's.");

  adam::bind(module.def_submodule("adam", "The fused Adam step."));
  codec::bind(
      module.def_submodule("codec", "Quantisation and entropy coding of 2D Gaussians, for .g2d files."));
  gaussians2d::bind(module.def_submodule("gaussians2d", "2D Gaussian rasterisation and fitting."));
  gaussians3d::bind(module.def_submodule("gaussians3d", "3D Gaussian splatting."));
  hashgrid::bind(module.def_submodule("hashgrid", "The multiresolution hash encoding."));
  mvp::bind(module.def_submodule("mvp", "Ray marching of a mixture of volumetric primitives."));
  sampling::bind(module.def_submodule("sampling", "Stratified sampling of pixels from a density."));
  pointops::bind(module.def_submodule("pointops", "kNN search, farthest-point sampling and grouping."));
  points::bind(module.def_submodule("points", "Point rasterisation and compositing."));
  spheres::bind(module.def_submodule("spheres", "Sphere rendering with Pulsar's blending function."));
  ssim::bind(module.def_submodule("ssim", "Fused SSIM and the photometric loss."));
  surface_loss::bind(module.def_submodule("surface_loss", "The losses on rendered normals and depth."));
  tsdf::bind(module.def_submodule(
      "tsdf", "Fusion of depth maps into a sparse TSDF, and of colours onto its surface."));
}

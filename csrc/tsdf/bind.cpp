// The Python bindings of TSDF fusion.
#include "core/bind.h"

#include <climits>

#include "tsdf/tsdf.h"

namespace rk::tsdf {
namespace {

constexpr int kVoxelFloats = sizeof(Voxel) / sizeof(float);

// One view. It keeps its arrays alive, so the pointers stay valid.
class DepthMapBinding {
 public:
  DepthMapBinding(const Device& device, FloatInput depths, Array<const int8_t> normals, FloatInput viewmat,
                  FloatInput intrinsics, int camera_model, float truncation)
      : device_(device), keep_alive_{depths, viewmat, intrinsics}, normals_(normals) {
    if (depths.ndim() != 2) throw std::invalid_argument("depths: expected (H, W)");
    map_ = {checked_cameras(viewmat, intrinsics, 1, int(depths.shape(1)), int(depths.shape(0)), camera_model,
                            device),
            checked_data(depths, pixels(), device, "depths"),
            checked_data(normals, 3 * pixels(), device, "normals"), truncation};
  }

  void integrate(Array<const int> bricks, float voxel_size, Array<float> voxels) const {
    const size_t count = bricks.size() / 3;
    if (count > INT_MAX / kBrickVoxels) throw std::invalid_argument("bricks: too many");
    float* values = checked_data(voxels, count * kBrickVoxels * kVoxelFloats, device_, "voxels");
    run_on<Kernels>(device_, Integrate{map_, checked_data(bricks, 0, device_, "bricks"), int(count),
                                       voxel_size, reinterpret_cast<Voxel*>(values)});
  }

  void add_colors(FloatInput image, FloatInput points, FloatInput normals, Array<float> sums) const {
    const size_t count = points.size() / 3;
    if (count > INT_MAX) throw std::invalid_argument("points: too many");
    run_on<Kernels>(device_, AddColors{map_, checked_data(image, 3 * pixels(), device_, "image"),
                                       checked_data(points, 0, device_, "points"),
                                       checked_data(normals, 3 * count, device_, "normals"), int(count),
                                       checked_data(sums, 4 * count, device_, "sums")});
  }

 private:
  size_t pixels() const { return keep_alive_[0].size(); }

  Device device_;
  FloatInput keep_alive_[3];
  Array<const int8_t> normals_;
  DepthMap map_;
};

}  // namespace

void bind(nb::module_ module) {
  using namespace nb::literals;
  module.attr("brick_cells") = kBrickCells;
  module.attr("voxel_floats") = kVoxelFloats;
  module.attr("normal_scale") = kNormalScale;
  nb::class_<DepthMapBinding>(module, "DepthMap", "One view's surface, for fusion.")
      .def(nb::init<const Device&, FloatInput, Array<const int8_t>, FloatInput, FloatInput, int, float>(),
           "device"_a, "depths"_a, "normals"_a, "viewmat"_a, "intrinsics"_a, "camera_model"_a, "truncation"_a,
           "`depths` is (H, W), with zero for unknown, and `normals` (H, W, 3), times `normal_scale`.")
      .def("integrate", &DepthMapBinding::integrate, "bricks"_a, "voxel_size"_a, "voxels"_a, ReleaseGil(),
           "Adds to `voxels`, (N, 9, 9, 9, voxel_floats). `bricks` is (N, 3), in int32.")
      .def("add_colors", &DepthMapBinding::add_colors, "image"_a, "points"_a, "normals"_a, "sums"_a,
           ReleaseGil(),
           "Adds to `sums`, (N, 4), the weighted colour and the weight of each point that the view sees.");
}

}  // namespace rk::tsdf

// The kernels of tsdf.h, written once for both devices.
#pragma once

#include "tsdf/tsdf.h"

namespace rk::tsdf {

// Depths that differ by more than this many truncations lie on two surfaces, and are not interpolated.
constexpr float kMaxDepthStep = 2.f;

// A view reaches τ behind its surface along the normal, but no further along its ray than τ over this.
constexpr float kMinDepthCosine = 0.5f;
// Two surfaces face opposite ways if their normals' cosine is under this.
constexpr float kOppositeCosine = -0.7f;

RK_HD Float3 load_normal(const int8_t* from) {
  return Float3{float(from[0]), float(from[1]), float(from[2])} * (1 / kNormalScale);
}

// What a depth map says of a point.
class Observation {
 public:
  RK_HD Observation(const DepthMap& map, const Float3& world) : width_(map.cameras.width) {
    const Camera<float> camera = map.cameras.at<float>(0);
    const Float3 point = camera.to_camera(world);
    const Vec2<float> pixel = project_point(map.cameras, camera, point).pixel;
    const float x = pixel.x - .5f, y = pixel.y - .5f;
    if (!(point.z > 0.f && x >= 0.f && y >= 0.f && x < width_ - 1 && y < map.cameras.height - 1)) return;
    corner_ = int(y) * width_ + int(x), fx_ = x - int(x), fy_ = y - int(y);
    const int nearest = corner_ + (fx_ > .5f) + (fy_ > .5f) * width_;
    float depth = map.depths[nearest];
    if (!(depth > 0.f)) return;
    const float *top = map.depths + corner_, *bottom = top + width_;
    const float low = vmin(vmin(top[0], top[1]), vmin(bottom[0], bottom[1])),
                high = vmax(vmax(top[0], top[1]), vmax(bottom[0], bottom[1]));
    if (low > 0.f && high - low < kMaxDepthStep * map.truncation) depth = interpolate(map.depths, 1);
    to_camera = map.cameras.camera_model == CameraModel::kOrtho ? Float3{0, 0, -1}
                                                                : point * (-1.f / vsqrt(dot(point, point)));
    distance = (point.z - depth) / (to_camera.z * map.truncation),
    normal = load_normal(map.normals + 3 * size_t(nearest));
  }

  // The bilinear sample of an image whose pixels are `stride` floats apart.
  RK_HD float interpolate(const float* image, int stride) const {
    const float *top = image + size_t(corner_) * stride, *bottom = top + size_t(width_) * stride;
    const float upper = top[0] + fx_ * (top[stride] - top[0]),
                lower = bottom[0] + fx_ * (bottom[stride] - bottom[0]);
    return upper + fy_ * (lower - upper);
  }

  float distance = -INFINITY;  // along the ray from the point to the surface, in truncations
  Float3 normal, to_camera;    // in camera space

 private:
  int width_, corner_;
  float fx_, fy_;
};

// A view's distance is taken along the surface's normal, so that all views agree on it. Its weight is the
// cosine, and falls to zero behind the surface, where the view can only guess.
template <class Backend>
void Kernels<Backend>::run(const Integrate& task) const {
  RunnerFor<Backend>(device).for_each(task.count * kBrickVoxels, [task] RK_LAMBDA(int index) {
    const int* brick = task.bricks + index / kBrickVoxels * 3;
    const int within = index % kBrickVoxels;
    const Float3 position = {float(brick[0] * kBrickCells + within / (kBrickSide * kBrickSide)),
                             float(brick[1] * kBrickCells + within / kBrickSide % kBrickSide),
                             float(brick[2] * kBrickCells + within % kBrickSide)};
    const Observation seen(task.map, position * task.voxel_size);
    if (!(seen.distance * kMinDepthCosine > -1.f)) return;
    Voxel& voxel = task.voxels[index];
    const float cosine = vmax(dot(seen.normal, seen.to_camera), 0.f), distance = seen.distance * cosine;
    const float falloff = vmin(1.f + seen.distance * vmax(cosine, kMinDepthCosine), 1.f);
    if (falloff <= 0.f) return;
    if (distance >= 1.f) return void(voxel.free_weight += cosine);
    const Float3 normal = task.map.cameras.template at<float>(0).rotation.transposed_matvec(seen.normal);
    if (voxel.weights[0] == 0.f) {
      const Float3 scaled = normal * (kNormalScale - 2);  // with room for the rounding of its length
      voxel.normal[0] = int8_t(scaled.x), voxel.normal[1] = int8_t(scaled.y),
      voxel.normal[2] = int8_t(scaled.z);
    }
    const int side = dot(normal, load_normal(voxel.normal)) < kOppositeCosine;
    const float weight = cosine * falloff;
    voxel.sums[side] += weight * distance, voxel.weights[side] += weight;
  });
}

// A view's weight is cos⁴, which leaves most to the views that face the point, and falls to zero where it is
// occluded.
template <class Backend>
void Kernels<Backend>::run(const AddColors& task) const {
  RunnerFor<Backend>(device).for_each(task.count, [task] RK_LAMBDA(size_t index) {
    const Observation seen(task.map, load3(task.points + 3 * index));
    if (!(vabs(seen.distance) < 1.f)) return;
    const Float3 normal =
        task.map.cameras.template at<float>(0).rotation.matvec(load3(task.normals + 3 * index));
    const float cosine = vmax(dot(normal, seen.to_camera), 0.f);
    const float weight = cosine * cosine * cosine * cosine * (1.f - vabs(seen.distance));
    float* sums = task.sums + 4 * index;
    for (int k = 0; k < 3; ++k) sums[k] += weight * seen.interpolate(task.image + k, 3);
    sums[3] += weight;
  });
}

}  // namespace rk::tsdf

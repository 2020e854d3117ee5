// The hash grid's levels: each one's scale, resolution, and choice of dense indexing or the spatial hash.
#include "hashgrid/op.h"

namespace rk::hashgrid {

float level_scale(int index, double per_level_scale, double base_resolution) {
  return float(base_resolution * std::pow(double(float(per_level_scale)), index) - 1);
}

double level_resolution(float scale) { return std::ceil(scale) + 2.0; }

Level make_level(int index, int first_row, int rows, int dimensions, double per_level_scale,
                 double base_resolution, bool tiled) {
  Level level = {.scale = level_scale(index, per_level_scale, base_resolution),
                 .first_row = uint32_t(first_row),
                 .multipliers = {1, 19349663, 83492791},
                 .rows = FastModulo::from_divisor(rows),
                 .period = FastModulo::from_divisor(1),
                 .tiled = tiled};
  double resolution = level_resolution(level.scale);
  if (tiled) {  // the period is the cube root in two dimensions too
    resolution = std::round(std::cbrt(rows));
    resolution -= resolution * resolution * resolution > rows;
    level.period = FastModulo::from_divisor(uint32_t(resolution));
  }
  level.hashed = std::pow(resolution, dimensions) > rows;
  if (!level.hashed)
    level.multipliers[1] = uint32_t(resolution), level.multipliers[2] = uint32_t(resolution * resolution);
  return level;
}

}  // namespace rk::hashgrid

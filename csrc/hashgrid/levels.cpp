// The shape of each level, from the table's layout.
#include "hashgrid/op.h"

namespace rk::hashgrid {

float scale_of(int index, double growth, double base_resolution) {
  return float(base_resolution * std::pow(double(float(growth)), index) - 1);
}

double vertices_of(float scale) { return std::ceil(scale) + 2.0; }

Level level_of(int index, int first_row, int rows, int dimensions, double growth, double base_resolution,
               bool tiled) {
  Level level = {.scale = scale_of(index, growth, base_resolution),
                 .first_row = uint32_t(first_row),
                 .factors = {1, 19349663, 83492791},
                 .rows = Modulus::of(rows),
                 .period = Modulus::of(1),
                 .tiled = tiled};
  double side = vertices_of(level.scale);
  if (tiled) {  // the period is the cube root in two dimensions too
    side = std::round(std::cbrt(rows));
    side -= side * side * side > rows;
    level.period = Modulus::of(uint32_t(side));
  }
  level.hashed = std::pow(side, dimensions) > rows;
  if (!level.hashed) level.factors[1] = uint32_t(side), level.factors[2] = uint32_t(side * side);
  return level;
}

}  // namespace rk::hashgrid

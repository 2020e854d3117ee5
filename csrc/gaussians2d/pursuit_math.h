// The kernels of pursuit.h, written once for both devices.
#pragma once

#include "gaussians2d/math.h"
#include "gaussians2d/pursuit.h"

namespace rk::gaussians2d {

// One level of a pyramid. It is zero outside the image.
struct Level {
  const float* values;  // (channels, rows, columns)
  float* scores;
  int channels, columns, rows;

  RK_HD Level(const Pyramid& p, int level)
      : values(level ? p.scratch + p.atoms() + int64_t(p.channels) * (p.first_atom(level) - p.first_atom(1))
                     : p.residual),
        scores(p.scratch + p.first_atom(level)),
        channels(p.channels),
        columns(p.columns(level)),
        rows(p.rows(level)) {}

  RK_HD int size() const { return columns * rows; }
  RK_HD bool contains(int x, int y) const {
    return unsigned(x) < unsigned(columns) && unsigned(y) < unsigned(rows);
  }
  RK_HD float at(int channel, int x, int y) const {
    return contains(x, y) ? values[channel * size() + y * columns + x] : 0.f;
  }

  RK_HD float filtered(int channel, int x, int y) const {
    const auto row = [&](int y) {
      return at(channel, x - 1, y) + 2.f * at(channel, x, y) + at(channel, x + 1, y);
    };
    return (row(y - 1) + 2.f * row(y) + row(y + 1)) / 16.f;
  }

  RK_HD bool is_maximum(int x, int y) const {
    const float score = scores[y * columns + x];
    bool largest = score > 0.f;
    for (int k = 0; k < 9; ++k) {
      largest &=
          score >= scores[clamp(y + k / 3 - 1, 0, rows - 1) * columns + clamp(x + k % 3 - 1, 0, columns - 1)];
    }
    return largest;
  }
};

// A hash of the key, as a number strictly between 0 and 1. The mixer is MurmurHash3's.
RK_HD float uniform_hash(uint32_t key) {
  key = (key ^ key >> 16) * 0x85ebca6bu;
  key = (key ^ key >> 13) * 0xc2b2ae35u;
  return (float((key ^ key >> 16) >> 16) + 0.5f) / 65536.f;
}

template <class Backend>
void PursuitKernels<Backend>::run(const RankAtoms& task) const {
  const RunnerFor<Backend> runner(device);
  for (int index = 0; index < task.pyramid.levels; ++index) {
    const Level level(task.pyramid, index), finer(task.pyramid, vmax(index - 1, 0));
    runner.for_each(index ? level.channels * level.size() : 0, [level, finer] RK_LAMBDA(int i) {
      const int channel = i / level.size(), x = i % level.columns * 2,
                y = i % level.size() / level.columns * 2;
      const_cast<float*>(level.values)[i] =
          0.25f * (finer.at(channel, x, y) + finer.at(channel, x + 1, y) + finer.at(channel, x, y + 1) +
                   finer.at(channel, x + 1, y + 1));
    });
    runner.for_each(level.size(), [level] RK_LAMBDA(int i) {
      float score = 0.f;
      for (int k = 0; k < level.channels; ++k) {
        const float product = level.filtered(k, i % level.columns, i / level.columns);
        score += product * product;
      }
      level.scores[i] = score;
    });
    const int first = task.pyramid.first_atom(index);
    const float bias = float(index) * std::log(task.level_gain);
    runner.for_each(level.size(), [task, level, first, bias] RK_LAMBDA(int i) {
      constexpr float kLast = -1000.f;  // below any float's log
      const float uniform = uniform_hash(task.seed * 0x9e3779b9u + uint32_t(first + i));
      task.priorities[first + i] =
          level.is_maximum(i % level.columns, i / level.columns)
              ? std::log(level.scores[i]) + bias - task.temperature * std::log(-std::log(uniform))
              : kLast * (1.f + uniform);
    });
  }
}

template <class Backend>
void PursuitKernels<Backend>::run(const SpawnAtoms& task) const {
  RunnerFor<Backend>(device).for_each(task.count, [task] RK_LAMBDA(int i) {
    const Pyramid& p = task.pyramid;
    int index = 0, atom = int(clamp<int64_t>(task.atoms[i], 0, p.atoms() - 1));
    for (; atom >= p.columns(index) * p.rows(index); ++index) atom -= p.columns(index) * p.rows(index);
    const Level level(p, index);
    const int x = atom % level.columns, y = atom / level.columns;
    const float pitch = float(1 << index), inverse_sigma = 1.f / (task.sigma * pitch);
    const auto center = [&](int at, int size) {
      return vmin((float(at) + 0.5f) * pitch, float(size)) - 0.5f;
    };
    float* row = task.gaussians + int64_t(i) * (kColor + p.channels);
    *reinterpret_cast<Ellipse*>(row) = {center(x, p.width), center(y, p.height), inverse_sigma, 0.f,
                                        inverse_sigma};
    // The least-squares colour is the inner product over the squared norm: 2πσ² · filtered / πσ².
    const float gain = level.is_maximum(x, y) ? -2.f * task.color_gain : 0.f;
    for (int k = 0; k < p.channels; ++k) row[kColor + k] = gain * level.filtered(k, x, y);
  });
}

}  // namespace rk::gaussians2d

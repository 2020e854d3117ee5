// Marching a patch of rays on the GPU. A warp takes it through each window step by step, and through the
// boxes that may cover a step by their index. So every ray gets its samples in their exact order.
#pragma once

#include "mvp/medium.h"
#include "mvp/packet.cuh"

namespace rk::mvp::cuda {

static_assert(sizeof(Desk::numbers) >= List::kRoom * sizeof(int));

// Each candidate goes to its rank among the boxes.
__device__ inline void sort_by_box(List& list, int size) {
  constexpr int kEach = List::kRoom / kWarpSize;
  Candidate own[kEach];
  int ranks[kEach] = {};
#pragma unroll
  for (int k = 0; k < kEach; ++k) own[k] = list.items[min(k * kWarpSize + lane_id(), size - 1)];
  for (int other = 0; other < size; ++other) {
    const int box = list.items[other].box;
#pragma unroll
    for (int k = 0; k < kEach; ++k) ranks[k] += box < own[k].box;
  }
  __syncwarp();
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    if (k * kWarpSize + lane_id() < size) list.items[ranks[k]] = own[k];
  }
  __syncwarp();
}

// Leaves the long candidates with only the steps that some ray may have in them.
template <class Crew>
__device__ void tighten(const Packet<Crew>& packet, unsigned rays, List& list, int size) {
  for (int base = 0; base < size; base += kWarpSize) {
    const int place = base + lane_id();
    const bool is_long = place < size && list.items[place].last - list.items[place].first >= List::kLong;
    for (unsigned left = warp_ballot(is_long); left; left &= left - 1) {
      Candidate& candidate = list.items[base + first_lane(left)];
      const Candidate own = packet.own_steps(candidate, rays);
      const int first = warp_min(own.first), last = warp_max(own.last);
      __syncwarp();
      if (lane_id() == 0) candidate.first = first, candidate.last = last;
    }
  }
  __syncwarp();
}

// Puts the boxes that may cover the step in `boxes`. Returns how many, and the step at which they change.
__device__ inline int cover(const List& list, int size, int step, int* boxes, int& until) {
  int count = 0;
  __syncwarp();  // the last ones have been read
  for (int base = 0; base < size; base += kWarpSize) {
    const Candidate candidate = list.items[min(base + lane_id(), size - 1)];
    const bool covers = base + lane_id() < size && candidate.covers(step, until);
    const unsigned covering = warp_ballot(covers);
    if (covers) boxes[count + __popc(covering & lanemask_lt())] = candidate.box;
    count += __popc(covering);
  }
  until = warp_min(until);
  __syncwarp();
  return count;
}

// A lane's sample: at a step, in one of the boxes that may cover it.
struct Turn {
  int step, place;

  __device__ void skip(int samples, int boxes, int stride) {
    for (place += samples; place >= boxes; place -= boxes) step += stride;
  }
};

// Every lane calls visit(inside, y, box, step) together, where `inside` says whether it has a sample there.
// Setting the ray's `end` to 0 ends it.
template <class Medium, class Crew, class Visit>
__device__ void march(const Medium& medium, const Tree& tree, int scene, Packet<Crew>& packet, Desk& desk,
                      Visit visit) {
  const Ray& ray = packet.ray;
  Sweep sweep(tree, scene);
  Window window;
  while (const int size = sweep.next(packet, desk.list, window)) {
    tighten(packet, window.rays, desk.list, size);
    sort_by_box(desk.list, size);
    for (int step = window.begin, until; step < window.end && packet.alive(step) & window.rays;
         step = until) {
      const int count = cover(desk.list, size, step, desk.numbers, until = window.end);
      if (count == 0) continue;
      const int stride = min_stride(medium, desk.numbers, count);
      Turn turn = {align_step(step, stride), 0};
      for (turn.skip(Crew::seat(), count, stride);; turn.skip(Crew::kSize, count, stride)) {
        const bool open = Crew::is_in(window.rays) && turn.step < min(until, ray.end);
        if (!__any_sync(kFullMask, open)) break;
        const int box = desk.numbers[turn.place];
        const Float4 y = Axes(tree.poses[box]).local_point(ray.at(turn.step));
        const bool inside =
            open && ray.begin <= turn.step && is_inside(y) && has_sample(medium, box, turn.step);
        visit(inside, y, box, turn.step);
      }
    }
  }
}

}  // namespace rk::mvp::cuda

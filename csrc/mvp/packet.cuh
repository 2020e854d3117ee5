// A patch of rays on the GPU, as traversal.h takes it: a warp, whose lanes are the rays. In the tree, the
// lanes are instead the children of four nodes. Every lane calls every function.
#pragma once

#include "core/launch.cuh"
#include "mvp/traversal.h"

namespace rk::mvp::cuda {

static_assert(Patches::kRays == kWarpSize);

// Small blocks, since some patches take far longer than their neighbours.
constexpr int kWarpsInBlock = 2, kRayBlock = kWarpsInBlock * kWarpSize;

// With few rays, the one that has the most samples would set the time. So a ray then has a crew of lanes,
// which take its samples in turn, and a warp has a part of a patch.
template <int Size>
struct Crew {
  static constexpr int kSize = Size;

  static int blocks(const Patches& patches) { return ceil_div(patches.count() * kSize, kWarpsInBlock); }

  __device__ static int patch() { return warp() / kSize; }
  __device__ static int ray_in_patch() { return (warp() % kSize * kWarpSize + lane_id()) / kSize; }
  __device__ static int seat() { return lane_id() % kSize; }
  __device__ static float from(int seat, float own) {
    return kSize > 1 ? __shfl_sync(kFullMask, own, seat, kSize) : own;
  }
  // In a set of rays, each has the bit of its crew's first lane.
  __device__ static bool is_in(unsigned rays) { return rays >> (lane_id() - seat()) & 1; }

 private:
  __device__ static int warp() { return blockIdx.x * kWarpsInBlock + threadIdx.x / kWarpSize; }
};

// Larger crews suit longer runs of samples in one box, and repeat more of the walk through the tree.
template <class Body>
void with_crew(const Sight& sight, Body body) {
  constexpr int kFewRays = 1 << 19, kLanesForFew = 4;
  sight.rays() <= kFewRays ? body(Crew<kLanesForFew>()) : body(Crew<1>());
}

// A warp's part of the shared memory.
struct Desk {
  List list;
  int numbers[kMaxLevels * kWarpSize];  // the nodes that are still to be seen; afterwards, free
};

template <class Crew>
class Packet {
 public:
  __device__ Packet(const Tree& tree, int scene, const Ray& ray, Desk& desk)
      : ray(ray), tree_(tree), scene_(scene), stack_(desk.numbers) {}

  __device__ unsigned alive(int step) const {
    return warp_ballot(Crew::seat() == 0 && ray.end > max(ray.begin, step));
  }

  __device__ Span steps(unsigned rays) const {
    return {warp_min(Crew::is_in(rays) ? ray.begin : kMaxSteps),
            warp_max(Crew::is_in(rays) ? ray.end - 1 : -1)};
  }

  __device__ Envelope envelope(unsigned rays, int step) const {
    Envelope all = Envelope::none();
    if (Crew::is_in(rays)) all = Envelope::of(ray, step);
    for (int stride = kWarpSize / 2; stride >= Crew::kSize; stride /= 2) {
      const auto across = [&](Float4 own) {
        return generate_float4(
            [&](int k) { return k < 3 ? __shfl_xor_sync(kFullMask, own[k], stride) : 0.f; });
      };
      all.add({across(all.low), across(all.high), across(all.least_stride), across(all.most_stride)});
    }
    return all;
  }

  __device__ bool gather(const Beam& beam, const Window& window, List& list, Tally& tally) const {
    __syncwarp();  // the last window has been read
    if (lane_id() == 0) stack_[0] = 0;
    bool fits = true;
    for (int depth = 1; depth > 0 && fits;) {
      __syncwarp();
      const int place = depth - 1 - lane_id() / kFan, node = place >= 0 ? stack_[place] : -1;
      depth = max(depth - kWarpSize / kFan, 0);
      __syncwarp();
      const int child = child_met(beam, node);
      const unsigned pushing = warp_ballot(child >= 0);
      // The deepest stay on top, so that the stack gains less than a warp's worth on each level.
      if (child >= 0) stack_[depth + __popc(pushing & ~lanemask_lt()) - 1] = child;
      depth += __popc(pushing);
      if (__any_sync(kFullMask, tree_.is_bottom(node))) fits = list_boxes(beam, window, node, list, tally);
    }
    __syncwarp();
    return fits;
  }

  // The steps of a candidate that this lane's ray may have in it.
  __device__ Candidate own_steps(const Candidate& candidate, unsigned rays) const {
    Candidate own = steps_of(ray, candidate, Axes(tree_.poses[candidate.box]));
    if (!Crew::is_in(rays) || !own.present()) own.first = kMaxSteps, own.last = -1;
    return own;
  }

  Ray ray;

 private:
  __device__ int child_met(const Beam& beam, int node) const {
    if (node < 0 || tree_.is_bottom(node)) return -1;
    const int child = tree_.child_node(node, lane_id() % kFan);
    return child >= 0 && beam.meets(tree_.bounds(scene_, child)) ? child : -1;
  }

  __device__ bool list_boxes(const Beam& beam, const Window& window, int node, List& list,
                             Tally& tally) const {
    const int box = tree_.is_bottom(node) ? tree_.child_box(scene_, node, lane_id() % kFan) : -1;
    Candidate candidate = {box, 0, -1};
    bool dwarfed = false;
    if (window.takes(box)) {
      const Axes axes(tree_.poses[box]);
      candidate = beam.steps_in(box, axes);
      dwarfed = candidate.present() && beam.dwarfs(candidate, axes, window.rays);
    }
    const unsigned listing = warp_ballot(candidate.present());
    if (tally.size + __popc(listing) > List::kRoom) return false;
    if (candidate.present()) list.items[tally.size + __popc(listing & lanemask_lt())] = candidate;
    tally.size += __popc(listing);
    if (const unsigned idle = warp_ballot(dwarfed)) {
      tally.dwarfed += __popc(idle), tally.idle_steps += warp_sum(dwarfed ? float(candidate.steps()) : 0.f);
    }
    return true;
  }

  const Tree& tree_;
  int scene_;
  int* stack_;
};

}  // namespace rk::mvp::cuda

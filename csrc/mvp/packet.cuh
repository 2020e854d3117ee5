// The CUDA ray packet of traversal.h: a warp whose lanes are the rays. During BVH traversal the lanes are
// instead the children of four nodes. Every lane calls every function.
#pragma once

#include "core/launch.cuh"
#include "mvp/traversal.h"

namespace rk::mvp::cuda {

static_assert(RayPatches::kRays == kWarpSize);

// Small blocks, since some patches take far longer than their neighbours.
constexpr int kWarpsPerBlock = 2, kMarchBlockSize = kWarpsPerBlock * kWarpSize;

__device__ inline int warp_index() { return blockIdx.x * kWarpsPerBlock + threadIdx.x / kWarpSize; }
inline int blocks_for_warps(int warps) { return ceil_div(warps, kWarpsPerBlock); }

// The lanes that share one ray. With few rays, the one that has the most samples would set the kernel's time.
// So several lanes then take a ray's samples in turn, and a packet is a part of a patch. Their number is a
// power of two: an int, or an integral_constant.
template <class Size>
struct RayLanes {
  Size size;

  __device__ int patch(int packet) const { return packet / size; }
  __device__ int ray_in_patch(int packet) const { return (packet % size * kWarpSize + lane_id()) / size; }
  __device__ int sublane() const { return lane_id() & (size - 1); }
  __device__ float shuffle(int source, float value) const {
    return size > 1 ? __shfl_sync(kFullMask, value, source, size) : value;
  }
  // Whether this lane's ray is in a set, in which each ray has the bit of its first lane.
  __device__ bool is_member(unsigned rays) const { return rays >> (lane_id() - sublane()) & 1; }

  // Calls body(sublane) in rising order, at least for each sublane in which some ray has `wanted` set.
  template <class Body>
  __device__ void for_each_sublane(bool wanted, Body body) const {
    if constexpr (std::is_integral_v<Size>) {
      if (size == 1) return body(0);
      unsigned sublanes = warp_ballot(wanted);
      for (int half = kWarpSize / 2; half >= size; half /= 2)
        sublanes = (sublanes | sublanes >> half) & ((1u << half) - 1);
      for (; sublanes; sublanes &= sublanes - 1) body(first_lane(sublanes));
    } else {
#pragma unroll
      for (int sublane = 0; sublane < Size::value; ++sublane) body(sublane);
    }
  }
};

template <int Size>
using FixedLanes = RayLanes<std::integral_constant<int, Size>>;

// More lanes suit longer runs of samples in one primitive, but repeat more of the BVH traversal.
constexpr int kFewRays = 1 << 19, kLanesForFew = 4;
RK_HD int lanes_per_ray(const RaySource& ray_source) {
  return ray_source.num_rays() <= kFewRays ? kLanesForFew : 1;
}

// Calls body(FixedLanes<lanes_per_ray>()).
template <class Body>
void with_ray_lanes(const RaySource& ray_source, Body body) {
  lanes_per_ray(ray_source) > 1 ? body(FixedLanes<kLanesForFew>()) : body(FixedLanes<1>());
}

// One of a power of two of interleaved sets of the BVH's leaves.
struct LeafSlice {
  int index, count;
};

// One warp's shared memory.
struct SharedStorage {
  CandidateList list;
  int ints[kMaxBvhDepth * kWarpSize];  // the traversal stack; afterwards, free for the caller
  // These two rest here between windows, which leaves their registers to the samples.
  Traversal traversal;
  LeafSlice slice;
};

// Where a packet looks for its candidates. The second and the third serve overloaded packets, and each would
// slow a kernel that has no use for it.
enum class Search {
  kBvh,
  kBvhOrScan,  // tests a window's primitives one by one, if they are few
  kBvhSlice,   // meets only the primitives of a LeafSlice
};

template <class Lanes, Search kSearch>
class Packet {
 public:
  // Starts or resumes a traversal of the scene.
  __device__ Packet(const Bvh& bvh, int scene, const Traversal& traversal, const Ray& ray, Lanes lanes,
                    SharedStorage& storage, LeafSlice slice = {0, 1})
      : ray(ray), lanes(lanes), bvh_(bvh), scene_(scene), storage_(storage) {
    __syncwarp();  // the last packet's have been read
    if (lane_id() == 0) storage.traversal = traversal, storage.slice = slice;
  }

  // Fills the storage's list, as Traversal::next does.
  __device__ int next_window(Window& window) {
    __syncwarp();
    Traversal traversal = storage_.traversal;
    const int size = traversal.next(*this, storage_.list, window);
    __syncwarp();
    if (lane_id() == 0) storage_.traversal = traversal;
    return size;
  }

  __device__ unsigned active_rays(int step) const {
    return warp_ballot(lanes.sublane() == 0 && ray.end > max(ray.begin, step));
  }

  __device__ Span step_range(unsigned rays) const {
    return {warp_min(lanes.is_member(rays) ? ray.begin : kMaxSteps),
            warp_max(lanes.is_member(rays) ? ray.end - 1 : -1)};
  }

  __device__ RayBounds ray_bounds(unsigned rays, int step) const {
    RayBounds bounds = RayBounds::none();
    if (lanes.is_member(rays)) bounds = RayBounds::from_ray(ray, step);
    for (int stride = kWarpSize / 2; stride >= lanes.size; stride /= 2) {
      const auto exchange = [&](Float4 value) {
        return generate_float4(
            [&](int k) { return k < 3 ? __shfl_xor_sync(kFullMask, value[k], stride) : 0.f; });
      };
      bounds.add({exchange(bounds.low), exchange(bounds.high), exchange(bounds.min_delta),
                  exchange(bounds.max_delta)});
    }
    return bounds;
  }

  __device__ bool find_candidates(const Beam& beam, const Window& window, CandidateList& list,
                                  ListStats& stats) const {
    __syncwarp();  // the last window has been read
    const bool fits = kSearch == Search::kBvhOrScan && window.has_few_primitives(bvh_.count)
                          ? scan(beam, window, list, stats)
                          : traverse(beam, window, list, stats);
    __syncwarp();
    return fits;
  }

  // Narrows a candidate to the steps at which this lane's ray may be inside it.
  __device__ Candidate intersect_own_ray(const Candidate& candidate, unsigned rays) const {
    Candidate own = intersect_ray(ray, candidate, LocalTransform(bvh_.poses[candidate.primitive]));
    if (!lanes.is_member(rays) || !own.valid()) own.first = kMaxSteps, own.last = -1;
    return own;
  }

  Ray ray;
  const Lanes lanes;

 private:
  __device__ bool scan(const Beam& beam, const Window& window, CandidateList& list, ListStats& stats) const {
    for (int first = window.first_primitive; first < window.end_primitive; first += kWarpSize) {
      if (!append_candidates(beam, window, first + lane_id(), list, stats)) return false;
    }
    return true;
  }

  __device__ bool traverse(const Beam& beam, const Window& window, CandidateList& list,
                           ListStats& stats) const {
    int* const stack = storage_.ints;
    const LeafSlice slice = kSearch == Search::kBvhSlice ? storage_.slice : LeafSlice{0, 1};
    if (lane_id() == 0) stack[0] = 0;
    bool fits = true;
    for (int depth = is_in_slice(0, slice); depth > 0 && fits;) {
      __syncwarp();
      const int slot = depth - 1 - lane_id() / kBvhWidth, node = slot >= 0 ? stack[slot] : -1;
      depth = max(depth - kWarpSize / kBvhWidth, 0);
      __syncwarp();
      const int child = intersected_child(beam, node, slice);
      const unsigned pushing = warp_ballot(child >= 0);
      // The deepest stay on top, so that the stack gains less than a warp's worth on each level.
      if (child >= 0) stack[depth + __popc(pushing & ~lanemask_lt()) - 1] = child;
      depth += __popc(pushing);
      if (__any_sync(kFullMask, bvh_.is_leaf(node))) {
        const int primitive =
            bvh_.is_leaf(node) ? bvh_.child_primitive(scene_, node, lane_id() % kBvhWidth) : -1;
        fits = append_candidates(beam, window, primitive, list, stats);
      }
    }
    return fits;
  }

  __device__ bool is_in_slice(int node, LeafSlice slice) const {
    return !bvh_.is_leaf(node) || (node & (slice.count - 1)) == slice.index;
  }

  __device__ int intersected_child(const Beam& beam, int node, LeafSlice slice) const {
    if (node < 0 || bvh_.is_leaf(node)) return -1;
    const int child = bvh_.child_node(node, lane_id() % kBvhWidth);
    return child >= 0 && is_in_slice(child, slice) && beam.intersects(bvh_.bounds(scene_, child)) ? child
                                                                                                  : -1;
  }

  __device__ bool append_candidates(const Beam& beam, const Window& window, int primitive,
                                    CandidateList& list, ListStats& stats) const {
    Candidate candidate = {primitive, 0, -1};
    bool undersized = false;
    if (window.includes(primitive)) {
      const LocalTransform transform(bvh_.poses[primitive]);
      candidate = beam.intersect(primitive, transform);
      undersized = candidate.valid() && beam.is_much_wider(candidate, transform, window.rays);
    }
    const unsigned appending = warp_ballot(candidate.valid());
    if (stats.size + __popc(appending) > CandidateList::kCapacity) return false;
    if (candidate.valid()) list.entries[stats.size + __popc(appending & lanemask_lt())] = candidate;
    stats.size += __popc(appending);
    if (const unsigned undersized_lanes = warp_ballot(undersized)) {
      stats.undersized += __popc(undersized_lanes);
      stats.wasted_steps += warp_sum(undersized ? float(candidate.num_steps()) : 0.f);
    }
    return true;
  }

  const Bvh& bvh_;
  int scene_;
  SharedStorage& storage_;
};

}  // namespace rk::mvp::cuda

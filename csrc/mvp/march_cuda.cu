// MVP's forward pass on the GPU. A warp takes its patch through each window step by step, and through the
// boxes that may cover a step by their index. So every ray gets its samples in their exact order.
#include "core/radix_sort.cuh"
#include "core/runner_cuda.cuh"
#include "mvp/march.h"
#include "mvp/packet.cuh"
#include "mvp/planting.h"

namespace rk::mvp {

using namespace cuda;

namespace {

// The blocks that a multiprocessor should hold at once, which bounds the registers.
constexpr int kResident = 16;

static_assert(sizeof(Desk::numbers) >= List::kRoom * sizeof(int));

__global__ void __launch_bounds__(kBlock)
    key_boxes(const Keys keys, int count, Digits digits, uint32_t* result, SortLedger* ledger) {
  __shared__ DigitCounter counter;
  counter.clear();
  if (thread_index() < count) counter.add(digits, result[thread_index()] = keys.of(int(thread_index())));
  counter.hand_in(ledger);
}

// Each candidate goes to its rank among the boxes.
__device__ void sort_by_box(List& list, int size) {
  constexpr int kEach = List::kRoom / kWarp;
  Candidate own[kEach];
  int ranks[kEach] = {};
#pragma unroll
  for (int k = 0; k < kEach; ++k) own[k] = list.items[min(k * kWarp + lane_index(), size - 1)];
  for (int other = 0; other < size; ++other) {
    const int box = list.items[other].box;
#pragma unroll
    for (int k = 0; k < kEach; ++k) ranks[k] += box < own[k].box;
  }
  __syncwarp();
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    if (k * kWarp + lane_index() < size) list.items[ranks[k]] = own[k];
  }
  __syncwarp();
}

// Leaves the long candidates with only the steps that some ray may have in them.
template <class Crew>
__device__ void tighten(const Packet<Crew>& packet, unsigned rays, List& list, int size) {
  for (int base = 0; base < size; base += kWarp) {
    const int place = base + lane_index();
    const bool is_long = place < size && list.items[place].last - list.items[place].first >= List::kLong;
    for (unsigned left = lanes_where(is_long); left; left &= left - 1) {
      Candidate& candidate = list.items[base + first_lane(left)];
      const Candidate own = packet.own_steps(candidate, rays);
      const int first = warp_least(own.first), last = warp_greatest(own.last);
      __syncwarp();
      if (lane_index() == 0) candidate.first = first, candidate.last = last;
    }
  }
  __syncwarp();
}

// Puts the boxes that may cover the step in `boxes`. Returns how many, and the step at which they change.
__device__ int cover(const List& list, int size, int step, int* boxes, int& until) {
  int count = 0;
  __syncwarp();  // the last ones have been read
  for (int base = 0; base < size; base += kWarp) {
    const Candidate candidate = list.items[min(base + lane_index(), size - 1)];
    const bool covers = base + lane_index() < size && candidate.covers(step, until);
    const unsigned covering = lanes_where(covers);
    if (covers) boxes[count + __popc(covering & lanes_below())] = candidate.box;
    count += __popc(covering);
  }
  until = warp_least(until);
  __syncwarp();
  return count;
}

// A lane's sample: at a step, in one of the boxes that may cover it.
struct Turn {
  int step, place;

  __device__ void skip(int samples, int boxes) {
    for (place += samples; place >= boxes; place -= boxes) ++step;
  }
};

// Every lane of a crew adds all its samples, in their order. So the sums are those that one lane would get.
template <class Crew, class Medium>
__device__ void take(const Medium& medium, bool met, Quad y, int box, int step, Pixel& pixel, Ray& ray,
                     Ending* endings, int index) {
  Quad shade = {};
  float opacity = 0.f;
  if (met) {
    const Sample sample = medium.at(box, y);
    if (sample.usable()) shade = sample.shade(step), opacity = sample.alpha;
  }
#pragma unroll
  for (int seat = 0; seat < Crew::kSize; ++seat) {
    const Quad its_shade = quad_of([&](int k) { return Crew::from(seat, shade[k]); });
    const float its_opacity = Crew::from(seat, opacity);
    Ending* const if_own = seat == Crew::seat() ? endings : nullptr;
    if (ray.end && pixel.take(its_shade, its_opacity, box, step, if_own, index)) ray.end = 0;
  }
}

template <class Medium, class Crew>
__global__ void __launch_bounds__(kRayBlock, kResident)
    draw(const __grid_constant__ Inputs in, const __grid_constant__ Medium medium,
         const __grid_constant__ Kept kept, const Patches patches, const Outputs out) {
  __shared__ Desk desks[kWarpsInBlock];
  Desk& desk = desks[threadIdx.x / kWarp];
  if (Crew::patch() >= patches.count()) return;
  const int index = patches.ray(Crew::patch(), Crew::ray_in_patch()),
            scene = patches.scene(Crew::patch(), in.boxes);
  Packet<Crew> packet(kept.tree, scene, ray_of(in.sight, index), desk);
  Ray& ray = packet.ray;
  Pixel pixel;

  Sweep sweep(kept.tree, scene);
  Window window;
  while (const int size = sweep.next(packet, desk.list, window)) {
    tighten(packet, window.rays, desk.list, size);
    sort_by_box(desk.list, size);
    for (int step = window.begin, until; step < window.end && packet.alive(step) & window.rays;
         step = until) {
      const int count = cover(desk.list, size, step, desk.numbers, until = window.end);
      if (count == 0) continue;
      Turn turn = {step, 0};
      for (turn.skip(Crew::seat(), count);; turn.skip(Crew::kSize, count)) {
        const bool open = Crew::is_in(window.rays) && turn.step < min(until, ray.end);
        if (!__any_sync(kAllLanes, open)) break;
        const int box = desk.numbers[turn.place];
        const Quad y = Axes(kept.tree.poses[box]).local_point(ray.at(turn.step));
        const bool met = open && ray.begin <= turn.step && is_inside(y);
        take<Crew>(medium, met, y, box, turn.step, pixel, ray, kept.endings, index);
      }
    }
  }
  if (index >= 0 && Crew::seat() == 0) pixel.write(ray, out, kept.endings, index);
}

}  // namespace

template <>
void Kernels<Cuda>::forward(const Inputs& in, Memory& memory, const Outputs& out) const {
  const Kept kept(memory.kept, in);
  const int boxes = in.boxes.total();
  const Keys keys(memory.scratch, in.boxes);
  const CudaSort sort(memory.scratch, boxes, 0, keys.bits(),
                      {memory.scratch.take<uint32_t>(boxes), kept.tree.order});
  if (!memory.present) return;

  const Stream stream(device);
  const CudaRunner runner(device);
  if (boxes) {
    sort.clear(stream);
    keys.survey(runner);
    stream.launch(key_boxes, boxes, keys, boxes, sort.digits, sort.input().keys, sort.ledger);
    sort.run(stream, true);
  }
  bound_levels(runner, kept.tree, in.boxes);
  const Patches patches(in.sight.canvas);
  with_medium(in, [&]<class Medium>(const Medium& medium) {
    with_crew(in.sight, [&]<class Crew>(Crew) {
      stream.launch_blocks(draw<Medium, Crew>, Crew::blocks(patches), kRayBlock, in, medium, kept, patches,
                           out);
    });
  });
}

}  // namespace rk::mvp

// The Driver of op.h on the CPU. Forward, a thread owns a tile. Backward, it owns a run of items that lie
// close together.
#pragma once

#include "core/radix_sort_cpu.h"
#include "unsorted_raster/grid_index.h"
#include "unsorted_raster/op.h"
#include "unsorted_raster/pixel_packet.h"

namespace rk::unsorted_raster {

class CpuDriver {
 public:
  using Real = VFloat;
  using Sorting = SortingWith<CpuRadixSort>;

  struct Scratch {
    Scratch(Arena&, const ImageBatchShape&) {}
  };

  CpuDriver(const Device& device, const ImageBatchShape& dims, const Filing& filing, const Scratch&)
      : threads_(device.threads), dims_(dims), filing_(filing) {}

  template <class Project>
  void file(const Sorting& sorting, const Project& project) const {
    uint32_t* keys = sorting.sort.input().keys;
    each_run(kGrain, [&](int image, int begin, int end) {
      const Project local = project;  // so that the compiler sees that no store changes it
      const Camera<float> camera = local.in.cameras.template at<float>(image);
      for (int item = begin; item < end; ++item) {
        keys[item] = filing_.key(image, sorting.boxes[item] = local(camera, item));
      }
    });
    const int drawn = sorting.sort.run(threads_, true);
    parallel_ranges(threads_, filing_.grid.keys(), kGrain, [&](int begin, int end) {
      for (int cell = begin; cell < end; ++cell) filing_.find_start(cell, sorting.sorted_keys, drawn);
    });
    parallel_ranges(threads_, drawn, kGrain, [&](int begin, int end) {
      for (int k = begin; k < end; ++k) filing_.boxes[k] = sorting.boxes[filing_.order[k]];
    });
  }

  template <class Pass>
  void draw(const Pass& pass) const {
    const Tiling tiles = {dims_.width, dims_.height, kTile, kTile};
    parallel_for(threads_, dims_.images * tiles.count(),
                 [&](int task) { draw_tile(pass, task / tiles.count(), tiles.tile(task % tiles.count())); });
  }

  template <class Body>
  void each_stamp(const Body& body) const {
    const Tiling tiles = {dims_.width, dims_.height, 8 * kTile, kTile / 2};
    parallel_for(threads_, dims_.images * tiles.count(), [&](int task) {
      each_stamp_in(task / tiles.count(), tiles.tile(task % tiles.count()), body);
    });
  }

  template <class Pass>
  void gather(const Pass& pass) const {
    constexpr int kMinTasks = 256, kLargestGrain = 512;
    const int drawn = filing_.drawn();
    parallel_ranges(threads_, drawn, clamp(drawn / kMinTasks, 1, kLargestGrain), [&](int begin, int end) {
      const Pass local = pass;
      for (int k = begin; k < end; ++k) {
        prefetch(local.records + filing_.order[vmin(k + kPrefetch, end - 1)]);
        const int item = filing_.order[k];
        const VFloat all = sums_over(local, item, filing_.boxes[k]);
        for (int j = 0; j < kSums; ++j) local.store(item, j, all[j]);
      }
    });
  }

  template <class Body>
  void each_item(float* parts, const Body& body) const {
    static_assert(kGrain % kItemsPerPart == 0);
    each_run(kGrain, [&](int image, int begin, int end) {
      const Body local = body;
      const Camera<float> camera = local.in.cameras.template at<float>(image);
      for (int first = begin; first < end; first += kItemsPerPart) {
        Camera<float> grad = {};
        for (int item = first; item < vmin(first + kItemsPerPart, end); ++item) local(camera, item, grad);
        if (!parts) continue;
        float* part = camera_part(parts, dims_, image, first - image * dims_.count);
        grad.for_each([&](float value, int place) { part[place] = value; });
      }
    });
  }

 private:
  static constexpr int kTile = 32, kGrain = 4096, kPrefetch = 8;
  static constexpr int kAcross = Stamp<Real>::kAcross, kDown = Stamp<Real>::kDown;

  // Calls body(image, begin, end) for runs of items that lie within one image.
  template <class Body>
  void each_run(int grain, Body body) const {
    const int runs = ceil_div(dims_.count, grain);
    parallel_for(threads_, dims_.images * runs, [&](int task) {
      const int image = task / runs, first = task % runs * grain, begin = image * dims_.count + first;
      body(image, begin, begin + vmin(grain, dims_.count - first));
    });
  }

  template <class Visit>
  void each_stamp_in(int image, const PixelBox& box, const Visit& visit) const {
    for (int row = unsigned(box.top) / kDown; row * kDown <= box.bottom; ++row) {
      for (int column = unsigned(box.left) / kAcross; column * kAcross <= box.right; ++column) {
        visit(Stamp<Real>::at(dims_, image, column, row));
      }
    }
  }

  // A large box is summed in bands. In one float, the last of millions of terms would be rounded away.
  template <class Pass>
  VFloat sums_over(const Pass& pass, int item, const PixelBox& box) const {
    constexpr int kBandPixels = 4096;
    const int rows = box.height() * int64_t(box.width()) < kBandPixels
                         ? kBandPixels
                         : kDown * ceil_div(kBandPixels / kDown, box.width());
    const auto entry = pass.entry(item);
    VFloat all = {};
    for (int top = box.top / kDown * kDown; top <= box.bottom; top += rows) {
      VFloat sums[kSums] = {};
      each_stamp_in(dims_.image_index(item), {box.left, top, box.right, vmin(top + rows - 1, box.bottom)},
                    [&](const Stamp<Real>& stamp) { pass.add(entry, stamp, sums); });
      all += transpose_reduce_add(sums);
    }
    return all;
  }

  template <class Record>
  static void prefetch(const Record* record) {
    __builtin_prefetch(record), __builtin_prefetch(reinterpret_cast<const char*>(record + 1) - 1);
  }

  // Calls visit(item, box) with the part of each item's box that lies in the tile. The records lie in no
  // order, so those of a few items are asked for before the first is used.
  template <class Record, class Visit>
  void each_item_in(int image, const PixelBox& tile, const Record* records, Visit visit) const {
    constexpr int kBatch = 32;
    int places[kBatch], count = 0;
    const auto flush = [&] {
      for (int k = 0; k < count; ++k) prefetch(records + filing_.order[places[k]]);
      for (int k = 0; k < count; ++k)
        visit(filing_.order[places[k]], filing_.boxes[places[k]].clipped_to(tile));
      count = 0;
    };
    for_each_near(filing_.grid, filing_.starts, image, tile, [&](int place) {
      places[count] = place, count += filing_.boxes[place].overlaps(tile);
      if (count == kBatch) flush();
    });
    flush();
  }

  template <class Pass>
  void draw_tile(const Pass pass, int image, const PixelBox& tile) const {
    typename Pass::State states[kTile / kDown][kTile / kAcross];
    const auto each_state = [&](const PixelBox& box, auto visit) {
      each_stamp_in(image, box, [&](const Stamp<Real>& stamp) {
        visit(states[unsigned(stamp.top) % kTile / kDown][unsigned(stamp.left) % kTile / kAcross], stamp);
      });
    };
    each_state(tile, [&](auto& state, const auto& stamp) { pass.start(state, stamp); });
    for (bool again = true; again;) {
      each_item_in(image, tile, pass.records, [&](int item, const PixelBox& box) {
        const auto entry = pass.entry(item);
        each_state(box, [&](auto& state, const auto&) { pass.add(state, entry, item); });
      });
      again = false;
      each_state(tile, [&](auto& state, const auto& stamp) { again |= pass.again(state, stamp); });
    }
    each_state(tile, [&](auto& state, const auto& stamp) { pass.finish(state, stamp); });
  }

  int threads_;
  ImageBatchShape dims_;
  Filing filing_;
};

}  // namespace rk::unsorted_raster

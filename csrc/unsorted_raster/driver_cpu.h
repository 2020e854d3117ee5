// The CPU Driver of op.h. Forward, a thread owns a tile. Backward, it owns a range of nearby primitives.
#pragma once

#include "core/radix_sort_cpu.h"
#include "unsorted_raster/grid_index.h"
#include "unsorted_raster/op.h"
#include "unsorted_raster/pixel_packet.h"

namespace rk::unsorted_raster {

class CpuDriver {
 public:
  using Real = VFloat;
  using BinningScratch = SortBuffers<CpuRadixSort>;

  struct Scratch {
    Scratch(Arena&, const ImageBatchShape&) {}
  };

  CpuDriver(const Device& device, const ImageBatchShape& dims, const GridIndex& grid_index, const Scratch&)
      : threads_(device.threads), dims_(dims), grid_index_(grid_index) {}

  template <class Project>
  void bin(const BinningScratch& binning, const Project& project) const {
    uint32_t* keys = binning.sort.input().keys;
    for_each_range(kGrain, [&](int image, int begin, int end) {
      const Project local = project;  // so that the compiler sees that no store changes it
      const Camera<float> camera = local.in.cameras.template at<float>(image);
      for (int primitive = begin; primitive < end; ++primitive) {
        keys[primitive] = grid_index_.key(image, binning.boxes[primitive] = local(camera, primitive));
      }
    });
    const int num_visible = binning.sort.run(threads_, true);
    parallel_ranges(threads_, grid_index_.grid.keys(), kGrain, [&](int begin, int end) {
      for (int cell = begin; cell < end; ++cell)
        grid_index_.find_cell_start(cell, binning.sorted_keys, num_visible);
    });
    parallel_ranges(threads_, num_visible, kGrain, [&](int begin, int end) {
      for (int k = begin; k < end; ++k) grid_index_.boxes[k] = binning.boxes[grid_index_.ids[k]];
    });
  }

  template <class Pass>
  void rasterize(const Pass& pass) const {
    const Tiling tiles = {dims_.width, dims_.height, kTile, kTile};
    parallel_for(threads_, dims_.images * tiles.count(), [&](int task) {
      rasterize_tile(pass, task / tiles.count(), tiles.tile(task % tiles.count()));
    });
  }

  template <class Body>
  void for_each_packet(const Body& body) const {
    const Tiling tiles = {dims_.width, dims_.height, 8 * kTile, kTile / 2};
    parallel_for(threads_, dims_.images * tiles.count(), [&](int task) {
      for_each_packet_in(task / tiles.count(), tiles.tile(task % tiles.count()), body);
    });
  }

  template <class Pass>
  void gather(const Pass& pass) const {
    constexpr int kMinTasks = 256, kMaxGrain = 512;
    const int num_visible = grid_index_.num_visible();
    parallel_ranges(threads_, num_visible, clamp(num_visible / kMinTasks, 1, kMaxGrain),
                    [&](int begin, int end) {
                      const Pass local = pass;
                      for (int k = begin; k < end; ++k) {
                        prefetch(local.records + grid_index_.ids[vmin(k + kPrefetch, end - 1)]);
                        const int primitive = grid_index_.ids[k];
                        const VFloat totals = sum_over_box(local, primitive, grid_index_.boxes[k]);
                        for (int j = 0; j < kNumSums; ++j) local.store(primitive, j, totals[j]);
                      }
                    });
  }

  template <class Body>
  void for_each_primitive(float* partials, const Body& body) const {
    static_assert(kGrain % kPrimitivesPerPartial == 0);
    for_each_range(kGrain, [&](int image, int begin, int end) {
      const Body local = body;
      const Camera<float> camera = local.in.cameras.template at<float>(image);
      for (int first = begin; first < end; first += kPrimitivesPerPartial) {
        Camera<float> grad = {};
        for (int primitive = first; primitive < vmin(first + kPrimitivesPerPartial, end); ++primitive)
          local(camera, primitive, grad);
        if (!partials) continue;
        float* partial = camera_grad_partial(partials, dims_, image, first - image * dims_.count);
        grad.for_each([&](float value, int k) { partial[k] = value; });
      }
    });
  }

 private:
  static constexpr int kTile = 32, kGrain = 4096, kPrefetch = 8;
  static constexpr int kWidth = PixelPacket<Real>::kWidth, kHeight = PixelPacket<Real>::kHeight;

  // Calls body(image, begin, end) for ranges of primitives that lie within one image.
  template <class Body>
  void for_each_range(int grain, Body body) const {
    const int ranges = ceil_div(dims_.count, grain);
    parallel_for(threads_, dims_.images * ranges, [&](int task) {
      const int image = task / ranges, first = task % ranges * grain, begin = image * dims_.count + first;
      body(image, begin, begin + vmin(grain, dims_.count - first));
    });
  }

  template <class Visit>
  void for_each_packet_in(int image, const PixelBox& box, const Visit& visit) const {
    for (int row = unsigned(box.top) / kHeight; row * kHeight <= box.bottom; ++row) {
      for (int column = unsigned(box.left) / kWidth; column * kWidth <= box.right; ++column) {
        visit(PixelPacket<Real>::at(dims_, image, column, row));
      }
    }
  }

  // Sums a pass over a box. A large box goes in bands of rows: in one float, the last of millions of terms
  // would be rounded away.
  template <class Pass>
  VFloat sum_over_box(const Pass& pass, int primitive, const PixelBox& box) const {
    constexpr int kBandPixels = 4096;
    const int rows = box.height() * int64_t(box.width()) < kBandPixels
                         ? kBandPixels
                         : kHeight * ceil_div(kBandPixels / kHeight, box.width());
    const auto entry = pass.entry(primitive);
    VFloat totals = {};
    for (int top = box.top / kHeight * kHeight; top <= box.bottom; top += rows) {
      VFloat sums[kNumSums] = {};
      for_each_packet_in(dims_.image_index(primitive),
                         {box.left, top, box.right, vmin(top + rows - 1, box.bottom)},
                         [&](const PixelPacket<Real>& packet) { pass.add(entry, packet, sums); });
      totals += transpose_reduce_add(sums);
    }
    return totals;
  }

  template <class Record>
  static void prefetch(const Record* record) {
    __builtin_prefetch(record), __builtin_prefetch(reinterpret_cast<const char*>(record + 1) - 1);
  }

  // Calls visit(primitive, box) with each primitive's box clipped to the tile. The records are scattered in
  // memory, so a batch of them is prefetched before the first is used.
  template <class Record, class Visit>
  void for_each_primitive_in(int image, const PixelBox& tile, const Record* records, Visit visit) const {
    constexpr int kBatch = 32;
    int batch[kBatch], count = 0;
    const auto flush = [&] {
      for (int k = 0; k < count; ++k) prefetch(records + grid_index_.ids[batch[k]]);
      for (int k = 0; k < count; ++k)
        visit(grid_index_.ids[batch[k]], grid_index_.boxes[batch[k]].clipped_to(tile));
      count = 0;
    };
    for_each_near(grid_index_.grid, grid_index_.starts, image, tile, [&](int index) {
      batch[count] = index, count += grid_index_.boxes[index].overlaps(tile);
      if (count == kBatch) flush();
    });
    flush();
  }

  template <class Pass>
  void rasterize_tile(const Pass pass, int image, const PixelBox& tile) const {
    typename Pass::State states[kTile / kHeight][kTile / kWidth];
    const auto for_each_state = [&](const PixelBox& box, auto visit) {
      for_each_packet_in(image, box, [&](const PixelPacket<Real>& packet) {
        visit(states[unsigned(packet.top) % kTile / kHeight][unsigned(packet.left) % kTile / kWidth], packet);
      });
    };
    for_each_state(tile, [&](auto& state, const auto& packet) { pass.init(state, packet); });
    for (bool another_round = true; another_round;) {
      for_each_primitive_in(image, tile, pass.records, [&](int primitive, const PixelBox& box) {
        const auto entry = pass.entry(primitive);
        for_each_state(box, [&](auto& state, const auto&) { pass.add(state, entry, primitive); });
      });
      another_round = false;
      for_each_state(
          tile, [&](auto& state, const auto& packet) { another_round |= pass.end_round(state, packet); });
    }
    for_each_state(tile, [&](auto& state, const auto& packet) { pass.finish(state, packet); });
  }

  int threads_;
  ImageBatchShape dims_;
  GridIndex grid_index_;
};

}  // namespace rk::unsorted_raster

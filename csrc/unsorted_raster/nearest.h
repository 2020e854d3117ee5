// Finding each pixel's nearest items without sorting them all.
//
// A pixel keeps eight in registers, by depth and then by number. If it is to list more, it looks at the items
// again for the eight that follow those, and so on.
#pragma once

#include "unsorted_raster/op.h"
#include "unsorted_raster/pixel_packet.h"

namespace rk::unsorted_raster {

constexpr int kRound = 8, kNoItem = -1;

template <class T>
struct alignas(kRound * sizeof(float)) Slots {
  IndexOf<T> items[kRound];

  RK_HD IndexOf<T> find(int item, int first_slot, IndexOf<T> otherwise) const {
    for (int j = 0; j < kRound; ++j) otherwise = items[j] == item ? first_slot + j + IndexOf<T>{} : otherwise;
    return otherwise;
  }
};

// The slots of all the pixels, kept for the backward pass. A round is written only if the one before was
// full.
template <class T>
class SlotTable {
 public:
  SlotTable(Arena& arena, const Inputs& in)
      : rounds_(in.for_backward ? ceil_div(in.slots, kRound) : 0),
        slots_(arena, Stamp<T>::count(in.dims), rounds_) {}

  RK_HD void store(const Stamp<T>& stamp, int first_slot, const Slots<T>& slots) const {
    if (rounds_) slots_.at(stamp, first_slot / kRound) = slots;
  }

  RK_HD const Slots<T>& round(const Stamp<T>& stamp, int first_slot) const {
    return slots_.at(stamp, first_slot / kRound);
  }

  // The slot in which each pixel has the item, or kNoItem.
  RK_HD IndexOf<T> find(const Stamp<T>& stamp, int item) const {
    Slots<T> slots = slots_.at(stamp);
    IndexOf<T> found = slots.find(item, 0, kNoItem + IndexOf<T>{});
    for (int k = 1; k < rounds_ && any(found < 0 && slots.items[kRound - 1] >= 0); ++k) {
      slots = slots_.at(stamp, k), found = slots.find(item, k * kRound, found);
    }
    return found;
  }

 private:
  int rounds_;
  Planes<Slots<T>> slots_;
};

template <class T>
class Nearest {
  using Index = IndexOf<T>;

 public:
  RK_HD void start() {
    first_slot = 0, floor_depth_ = broadcast<T>(-INFINITY), floor_item_ = Index{}, clear();
  }

  // The depth must be finite.
  template <class Mask>
  RK_HD void offer(Mask covered, T depth, int number) {
    const Index item = number + Index{};
    const auto before_slot = [&](int j) { return precedes(depth, item, depths[j], slots.items[j]); };
    const auto enters =
        covered && before_slot(kRound - 1) && precedes(floor_depth_, floor_item_, depth, item);
    if (!any(enters)) return;
    depth = enters ? depth : broadcast<T>(INFINITY);
    auto here = enters;
    for (int j = kRound - 1; j > 0; --j) {
      const auto earlier = before_slot(j - 1);
      depths[j] = earlier ? depths[j - 1] : here ? depth : depths[j];
      slots.items[j] = earlier ? slots.items[j - 1] : here ? item : slots.items[j];
      here = earlier;
    }
    depths[0] = here ? depth : depths[0], slots.items[0] = here ? item : slots.items[0];
  }

  // For one pixel, from a search of other items in the same round.
  RK_HD void merge(const Nearest& other) {
    for (int j = 0; j < kRound; ++j) offer(other.slots.items[j] >= 0, other.depths[j], other.slots.items[j]);
  }

  // Empties the slots past the last that the pixel lists, and writes the rest to wherever they are wanted.
  RK_HD void end_round(const Inputs& in, const Stamp<T>& stamp, const SlotTable<T>& table,
                       const Listing& listing) {
    for (int j = 0; j < kRound; ++j) {
      if (first_slot + j >= in.slots) slots.items[j] = kNoItem + Index{};
    }
    table.store(stamp, first_slot, slots);
    if (!listing.items) return;
    stamp.each_pixel(in.dims, [&](int k, size_t pixel) {
      const size_t first = pixel * in.slots + first_slot;
      for (int j = 0; j < kRound; ++j) {
        if (first_slot + j >= in.slots) break;
        const int item = listing.items[first + j] = lane(slots.items[j], k);
        listing.depths[first + j] = item < 0 ? kNoItem : lane(depths[j], k);
      }
    });
  }

  // Returns whether another round could find more.
  RK_HD bool next_round(int wanted) {
    const bool more = any(slots.items[kRound - 1] >= 0) && first_slot + kRound < wanted;
    floor_depth_ = depths[kRound - 1], floor_item_ = slots.items[kRound - 1];
    first_slot += kRound, clear();
    return more;
  }

  // Pads the places that no round has come to.
  template <class Value>
  RK_HD void pad(const Inputs& in, const Stamp<T>& stamp, Value* list) const {
    stamp.each_pixel(in.dims, [&](int, size_t pixel) {
      for (int slot = first_slot; slot < in.slots; ++slot) list[pixel * in.slots + slot] = kNoItem;
    });
  }

  Slots<T> slots;
  T depths[kRound];
  int first_slot;

 private:
  RK_HD static auto precedes(T depth, Index item, T other_depth, Index other_item) {
    return (depth < other_depth) | ((depth == other_depth) & (item < other_item));
  }

  RK_HD void clear() {
    for (int j = 0; j < kRound; ++j) depths[j] = broadcast<T>(INFINITY), slots.items[j] = kNoItem + Index{};
  }

  T floor_depth_;  // of the last item of the round before
  Index floor_item_;
};

}  // namespace rk::unsorted_raster

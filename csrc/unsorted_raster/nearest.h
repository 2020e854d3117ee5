// Top-K selection: each pixel's K nearest hits, without sorting all the primitives.
//
// A pixel keeps eight in registers by insertion sort, ordered by depth and then by id. If K is larger, it
// visits the primitives again for the next eight, and so on. Each such visit is a round.
#pragma once

#include "unsorted_raster/op.h"
#include "unsorted_raster/pixel_packet.h"

namespace rk::unsorted_raster {

constexpr int kSlotsPerRound = 8, kNoHit = -1;

// The ids of one round's hits, nearest first.
template <class T>
struct alignas(kSlotsPerRound * sizeof(float)) Slots {
  IndexOf<T> ids[kSlotsPerRound];

  RK_HD IndexOf<T> find(int primitive, int first_slot, IndexOf<T> fallback) const {
    for (int j = 0; j < kSlotsPerRound; ++j)
      fallback = ids[j] == primitive ? first_slot + j + IndexOf<T>{} : fallback;
    return fallback;
  }
};

// The slots of all the pixels, saved for the backward pass. A round is written only if the one before was
// full.
template <class T>
class SlotTable {
 public:
  SlotTable(Arena& arena, const Inputs& in)
      : rounds_(in.for_backward ? ceil_div(in.slots, kSlotsPerRound) : 0),
        slots_(arena, PixelPacket<T>::count(in.dims), rounds_) {}

  RK_HD void store(const PixelPacket<T>& packet, int first_slot, const Slots<T>& slots) const {
    if (rounds_) slots_.at(packet, first_slot / kSlotsPerRound) = slots;
  }

  RK_HD const Slots<T>& round(const PixelPacket<T>& packet, int first_slot) const {
    return slots_.at(packet, first_slot / kSlotsPerRound);
  }

  // The slot in which each pixel lists the primitive, or kNoHit.
  RK_HD IndexOf<T> find(const PixelPacket<T>& packet, int primitive) const {
    Slots<T> slots = slots_.at(packet);
    IndexOf<T> found = slots.find(primitive, 0, kNoHit + IndexOf<T>{});
    for (int k = 1; k < rounds_ && any(found < 0 && slots.ids[kSlotsPerRound - 1] >= 0); ++k) {
      slots = slots_.at(packet, k), found = slots.find(primitive, k * kSlotsPerRound, found);
    }
    return found;
  }

 private:
  int rounds_;
  PacketPlanes<Slots<T>> slots_;
};

// The nearest hits of a pixel packet in the current round.
template <class T>
class NearestHits {
  using Index = IndexOf<T>;

 public:
  RK_HD void init() {
    first_slot = 0, previous_depth_ = broadcast<T>(-INFINITY), previous_id_ = Index{}, clear();
  }

  // Inserts a hit in the `covered` lanes, if it belongs to this round. The depth must be finite.
  template <class Mask>
  RK_HD void insert(Mask covered, T depth, int primitive) {
    const Index id = primitive + Index{};
    const auto before_slot = [&](int j) { return precedes(depth, id, depths[j], slots.ids[j]); };
    const auto enters =
        covered && before_slot(kSlotsPerRound - 1) && precedes(previous_depth_, previous_id_, depth, id);
    if (!any(enters)) return;
    depth = enters ? depth : broadcast<T>(INFINITY);
    auto at_or_before = enters;
    for (int j = kSlotsPerRound - 1; j > 0; --j) {
      const auto shifts = before_slot(j - 1);
      depths[j] = shifts ? depths[j - 1] : at_or_before ? depth : depths[j];
      slots.ids[j] = shifts ? slots.ids[j - 1] : at_or_before ? id : slots.ids[j];
      at_or_before = shifts;
    }
    depths[0] = at_or_before ? depth : depths[0], slots.ids[0] = at_or_before ? id : slots.ids[0];
  }

  // Merges the hits that the same pixel found among other primitives in this round.
  RK_HD void merge(const NearestHits& other) {
    for (int j = 0; j < kSlotsPerRound; ++j)
      insert(other.slots.ids[j] >= 0, other.depths[j], other.slots.ids[j]);
  }

  // Clears the slots past `in.slots`, and writes the round to the slot table and the hit lists, if any.
  RK_HD void store_round(const Inputs& in, const PixelPacket<T>& packet, const SlotTable<T>& slot_table,
                         const HitLists& hit_lists) {
    for (int j = 0; j < kSlotsPerRound; ++j) {
      if (first_slot + j >= in.slots) slots.ids[j] = kNoHit + Index{};
    }
    slot_table.store(packet, first_slot, slots);
    if (!hit_lists.ids) return;
    packet.for_each_pixel(in.dims, [&](int k, size_t pixel) {
      const size_t first = pixel * in.slots + first_slot;
      for (int j = 0; j < kSlotsPerRound; ++j) {
        if (first_slot + j >= in.slots) break;
        const int primitive = hit_lists.ids[first + j] = lane(slots.ids[j], k);
        hit_lists.depths[first + j] = primitive < 0 ? kNoHit : lane(depths[j], k);
      }
    });
  }

  // Begins the next round, and returns whether it could find more hits.
  RK_HD bool next_round(int max_slots) {
    const bool more = any(slots.ids[kSlotsPerRound - 1] >= 0) && first_slot + kSlotsPerRound < max_slots;
    previous_depth_ = depths[kSlotsPerRound - 1], previous_id_ = slots.ids[kSlotsPerRound - 1];
    first_slot += kSlotsPerRound, clear();
    return more;
  }

  // Pads the slots that no round reached with -1.
  template <class Value>
  RK_HD void pad(const Inputs& in, const PixelPacket<T>& packet, Value* list) const {
    packet.for_each_pixel(in.dims, [&](int, size_t pixel) {
      for (int slot = first_slot; slot < in.slots; ++slot) list[pixel * in.slots + slot] = kNoHit;
    });
  }

  Slots<T> slots;
  T depths[kSlotsPerRound];
  int first_slot;

 private:
  RK_HD static auto precedes(T depth, Index id, T other_depth, Index other_id) {
    return (depth < other_depth) | ((depth == other_depth) & (id < other_id));
  }

  RK_HD void clear() {
    for (int j = 0; j < kSlotsPerRound; ++j)
      depths[j] = broadcast<T>(INFINITY), slots.ids[j] = kNoHit + Index{};
  }

  T previous_depth_;  // of the last hit of the previous round
  Index previous_id_;
};

}  // namespace rk::unsorted_raster

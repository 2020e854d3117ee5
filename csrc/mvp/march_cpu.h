// Marching a patch of rays on the CPU. A thread takes it through each window step by step, and through the
// boxes that may cover a step by their index. So every ray gets its samples in their exact order.
#pragma once

#include "mvp/medium.h"
#include "mvp/packet_cpu.h"

namespace rk::mvp::cpu {

template <class Medium, class Take>
void march_window(const Medium& medium, const Tree& tree, Packet& packet, const Window& window,
                  const List& list, int size, Take& take) {
  int boxes[List::kRoom], count = 0, stride = 1;
  for (int step = window.begin, until = step; step < window.end && packet.alive(step) & window.rays;) {
    if (step == until) {
      count = 0, until = window.end;
      for (int k = 0; k < size; ++k)
        boxes[count] = list.items[k].box, count += list.items[k].covers(step, until);
      stride = min_stride(medium, boxes, count);
    }
    unsigned open = packet.open_at(step) & window.rays;
    for (const int box : std::span(boxes, count)) {
      if (!has_sample(medium, box, step)) continue;
      Places local;
      const unsigned inside = packet.inside(open, step, tree.poses[box], local);
      if (!inside) continue;
      const auto& material = medium.of(box);
      for_each_bit(inside, [&](int k) {
        const Sample sample = material.at(box, to_float4(local.get(k)));
        if (sample.usable() && take(k, sample, box, step)) packet.end(k), open &= ~(1u << k);
      });
    }
    step = count ? vmin(align_step(step + 1, stride), until) : until;
  }
}

// Calls take(ray, sample, box, step) for each sample. It returns whether that ends the ray.
// The medium is a copy, so that the compiler sees that no store changes it.
template <class Medium, class Take>
void march(const Medium medium, const Tree& tree, int scene, Packet& packet, Take take) {
  Sweep sweep(tree, scene);
  List list;
  Window window;
  while (const int size = sweep.next(packet, list, window)) {
    for (int k = 0; k < size; ++k) packet.tighten(list.items[k], window.rays);
    std::sort(list.items, list.items + size,
              [](const Candidate& a, const Candidate& b) { return a.box < b.box; });
    march_window(medium, tree, packet, window, list, size, take);
  }
}

}  // namespace rk::mvp::cpu

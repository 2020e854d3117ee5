// Ray marching on the CPU. A thread takes its patch through each window step by step, and through a step's
// candidates by primitive index. So every ray gets its samples in their exact order.
#pragma once

#include "mvp/medium.h"
#include "mvp/packet_cpu.h"

namespace rk::mvp::cpu {

template <class Medium, class Visit>
void march_window(const Medium& medium, const Bvh& bvh, Packet& packet, const Window& window,
                  const CandidateList& list, int size, Visit& visit) {
  int primitives[CandidateList::kCapacity], count = 0, stride = 1;
  for (int step = window.begin, until = step; step < window.end && packet.active_rays(step) & window.rays;) {
    if (step == until) {
      count = 0, until = window.end;
      for (int k = 0; k < size; ++k)
        primitives[count] = list.entries[k].primitive, count += list.entries[k].covers(step, until);
      stride = min_stride(medium, primitives, count);
    }
    unsigned active = packet.sampling_at(step) & window.rays;
    for (const int primitive : std::span(primitives, count)) {
      if (!has_sample(medium, primitive, step)) continue;
      PacketPoints local;
      const unsigned inside = packet.inside(active, step, bvh.poses[primitive], local);
      if (!inside) continue;
      const auto& payload = medium.payload(primitive);
      for_each_bit(inside, [&](int k) {
        const Sample sample = payload.sample(primitive, to_float4(local.get(k)));
        if (sample.valid() && visit(k, sample, primitive, step)) packet.terminate(k), active &= ~(1u << k);
      });
    }
    step = count ? vmin(align_step(step + 1, stride), until) : until;
  }
}

// Marches a packet, calling visit(ray, sample, primitive, step) for each sample; true terminates the ray. The
// medium is passed by value, so that the compiler sees that no store changes it.
template <class Medium, class Visit>
void march(const Medium medium, const Bvh& bvh, int scene, Packet& packet, Visit visit) {
  Traversal traversal(bvh, scene);
  CandidateList list;
  Window window;
  while (const int size = traversal.next(packet, list, window)) {
    for (int k = 0; k < size; ++k) packet.tighten(list.entries[k], window.rays);
    std::sort(list.entries, list.entries + size,
              [](const Candidate& a, const Candidate& b) { return a.primitive < b.primitive; });
    march_window(medium, bvh, packet, window, list, size, visit);
  }
}

}  // namespace rk::mvp::cpu

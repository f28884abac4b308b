// A split along K within a cluster. Each part of the tile belongs to one of the blocks, and the
// others send it their sums, thread to thread. That saves a kernel and two trips to memory.
//
// The time goes with the bytes that an owner receives, so larger clusters halve the tokens too:
//
//   owners:  warpgroup 0 [    0    ]      halved:  [ 0  |  2  ]
//            warpgroup 1 [    1    ]               [ 1  |  3  ]
#pragma once

#include <cstdint>

#include "kernels/hopper/pipeline.cuh"
#include "ptx/cluster.cuh"
#include "ptx/shared.cuh"

namespace mxmm::hopper {

// All threads of the cluster meet once before any sums are sent. A small inbox has its own space,
// so they arrive as soon as its barrier exists. A large one takes the rings' place, so they arrive
// when they are done with those, which costs about 0.25 us.
__device__ __forceinline__ bool arrives_early(const Arguments& args) {
  return args.layout.inbox_offset != 0;
}

__device__ __forceinline__ void finish_meeting(const Arguments& args) {
  __syncwarp();
  if (!arrives_early(args)) {
    ptx::release_shared_to_cluster();
    ptx::arrive_at_cluster();
  }
  ptx::wait_for_cluster();
}

template <typename C>
__device__ bool halves_sums(const Arguments& args) {
  return C::kMayHalveSums && args.halves_sums;
}

// The tokens of a tile that come before this block's part.
template <typename C>
__device__ int tokens_before_part(const Arguments& args) {
  return halves_sums<C>(args) && ptx::cluster_rank() / kWarpgroups == 1 ? C::kTokens / 2 : 0;
}

// Narrows a tile to this block's part, which may have no tokens.
template <typename C>
__device__ cuda::Work own_part(const Arguments& args, cuda::Work work) {
  if (halves_sums<C>(args)) {
    work.first_token += tokens_before_part<C>(args);
    work.tokens = min(work.tokens - tokens_before_part<C>(args), C::kTokens / 2);
  }
  return work;
}

// Sums are added in the order of the blocks, whichever owns them, so that a token's bits don't
// depend on its place in the tile.
template <int Parts, int Count>
__device__ bool exchange(const Ring& inbox, int senders, int octets, int tokens,
                         float (&sums)[Count]) {
  constexpr int kOctets = Count / 4 / Parts;
  constexpr int kOctetBytes = ptx::kWarpgroupThreads * sizeof(float4);
  const int sender_bytes = octets * kOctetBytes;
  const int warpgroup = threadIdx.x / ptx::kWarpgroupThreads;
  const int rank = ptx::cluster_rank();
  const int thread = threadIdx.x % ptx::kWarpgroupThreads;
  const uint32_t first_slot = inbox.stage() + thread * sizeof(float4);
  int own_tokens = 0;
#pragma unroll
  for (int part = 0; part < Parts; ++part, tokens -= 8 * kOctets) {
    const int owner = part * kWarpgroups + warpgroup;
    if (rank == owner) {
      own_tokens = min(tokens, 8 * kOctets);
      continue;
    }
    const uint32_t slot = first_slot + (rank < owner ? rank : rank - 1) * sender_bytes;
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      if (8 * j >= tokens) break;
      const int i = 4 * (part * kOctets + j);
      ptx::send(owner, slot + j * kOctetBytes, inbox.full(),
                {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
  }
  if (own_tokens <= 0) return false;
  if (thread == 0) ptx::expect_bytes(inbox.full(), senders * ceil_div(own_tokens, 8) * kOctetBytes);
  ptx::wait_for_bytes(inbox.full());
  const auto add_slots = [&](int first, int end) {
#pragma unroll 1
    for (int i = first; i < end; ++i) {
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        if (8 * j > kMostNarrowTokens && j == octets) break;
        // Past the last token this adds leftovers to sums that are never stored.
        const auto part = ptx::load_shared<float4>(first_slot + i * sender_bytes + j * kOctetBytes);
        sums[4 * j] += part.x, sums[4 * j + 1] += part.y;
        sums[4 * j + 2] += part.z, sums[4 * j + 3] += part.w;
      }
    }
  };
  const int earlier = Parts == 2 && rank >= kWarpgroups ? rank : 0;
  if (earlier > 0) {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) sums[i] = 0;
    add_slots(0, earlier);
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) sums[i] += sums[Count / 2 + i];
  }
  add_slots(earlier, senders);
  return true;
}

// Returns whether this warpgroup's `sums` now begin with the whole sums of `part`. A block has only
// one segment.
template <typename C>
__device__ bool gather(const Arguments& args, const Ring& inbox, const cuda::Work& part,
                       bool has_rows, float (&sums)[C::kTokens / 2]) {
  const int senders = args.schedule.deal().cluster - 1;
  finish_meeting(args);
  if (!has_rows) return false;
  const int octets = (C::kIsWide ? args.tile_tokens : C::kTokens) / 8;
  if (!halves_sums<C>(args)) return exchange<1>(inbox, senders, octets, part.tokens, sums);
  const int tile_start = part.first_token - tokens_before_part<C>(args);
  return exchange<2>(inbox, senders, octets / 2, static_cast<int>(args.params.x.rows) - tile_start,
                     sums);
}

}  // namespace mxmm::hopper

#pragma once

namespace mxmm {

// All that the planner knows about a GPU.
struct Device {
  int arch = 0;                   // what the loaded kernels were compiled for, as in sm_<arch>
  int sms = 0;                    // multiprocessors that a launch can use
  int shared_bytes = 0;           // the most that one block may ask for
  int shared_bytes_per_sm = 0;    // each resident block also takes 1 KiB of this
  bool has_wgmma = false;         // the kernels for sm_90a were built, and load
  bool block_scaled_mma = false;  // Blackwell's native kernels were built, and may be used
  int idle_sms = 0;               // the card's others, in a green context
  int largest_cluster = 8;        // whose blocks are sure to find SMs together

  constexpr Device whole_card() const {
    return {arch, sms + idle_sms, shared_bytes, shared_bytes_per_sm, has_wgmma, block_scaled_mma};
  }

  // Kernels built as PTX for an older card lack these on a newer one too.
  constexpr bool has_overlapped_launch() const { return arch >= 90; }
  constexpr bool has_clusters() const { return arch >= 90; }
  // Clusters of three or more blocks fit into 120 of an H100's 132 SMs.
  constexpr int sms_for_large_clusters() const { return sms - sms / 11; }
  constexpr bool has_fp8_mma() const { return arch >= 89; }
  // From sm_90 to sm_110 the compiler makes that instruction out of conversions and fp16 ones.
  constexpr bool has_fast_fp8_mma() const { return arch == 89 || arch / 10 == 12; }
};

}  // namespace mxmm

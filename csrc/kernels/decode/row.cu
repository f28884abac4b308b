// The kernel for one row of x and an FP4 weight, where decoding and a launch's fixed costs weigh
// more than memory does.
//
// mma.sync's 8 columns hold not 8 tokens but 8 slabs of the one, and its row g meets its column g.
// So each four lanes can take any slab of any quad of weight rows, and only the diagonal is kept:
//
//   quad 0: | 0 | 1 | 2 | ... | 21 | 22 |     A stripe's slabs are numbered so, and a turn gives
//   quad 1: | 23 | 24 | ...             |     the next 128 to the block's 128 groups of lanes.
//
// That shares a matrix evenly down to four rows an SM, with no split of K between blocks. x and the
// stripe's scales are put into shared memory first, and a lane copies only codes that it reads
// itself, so no warp waits for another until the end. Then each row's slabs are added in one order.
#include <stdexcept>

#include "kernels/decode/fused.cuh"
#include "kernels/launch.cuh"
#include "kernels/linear.h"
#include "kernels/packed_output.cuh"
#include "kernels/warp/piece.cuh"
#include "plan/decode_row.h"
#include "ptx/mma.cuh"
#include "ptx/registers.cuh"

namespace mxmm::cuda {
namespace {

using decode_row::kQuadRows;
using decode_row::kThreads;

constexpr int kTurnSlabs = kThreads / 4;
// The first half of the threads brings x in. The second brings the scales, and writes the outputs.
constexpr uint32_t kHalf = kThreads / 2;
static_assert(kHalf == kNormThreads);

// The codes or the scales, by quads.
struct QuadView {
  const uint8_t* runs[2];  // the first row, and the first of the ups if those lie apart
  int64_t batch_stride;
  uint32_t stride;   // from a quad to the next
  uint32_t padding;  // after each row

  QuadView(const View& view, int64_t row_bytes, RowView order)
      : runs{view.data, view.row(0, order.stored(order.paired))},
        batch_stride(view.batch_stride),
        stride(static_cast<uint32_t>(view.row_stride * (kQuadRows >> order.paired))),
        padding(static_cast<uint32_t>(view.row_stride - row_bytes)) {}

  __device__ int64_t offset(const Work& work) const {
    return work.batch * batch_stride +
           uint64_t{stride} * (static_cast<uint32_t>(work.first_row) / kQuadRows);
  }
};

// All 16 warps run whatever is outside the main loop, so the host works out what it can.
struct RowConfig {
  Divisor stripes, tokens;
  uint32_t unit_rows, stripe_units, longer_stripes;
  QuadView codes, scales;
  int64_t code_rows[kQuadRows];      // from the first
  uint32_t scale_rows[kQuadRows];    // their places in shared memory, but for their runs' skew
  uint32_t slabs, pieces;            // in a row; a piece has 32 columns
  uint32_t slabs_inverse;            // times 2^16, which is exact enough for one turn's
  uint32_t turn_quads, turn_pieces;  // how far a turn moves a lane
  uint32_t prefetch_bytes;           // for each run of rows
  int lead_slabs;
  decode_row::Layout layout;
  Fused fused;

  __device__ Work work(const LinearParams& params) const {
    const uint32_t tile = stripes.quotient(blockIdx.x);
    const uint32_t stripe = blockIdx.x - tile * stripes.value();
    const uint32_t batch = tokens.quotient(tile);
    const uint32_t row = (stripe * stripe_units + min(stripe, longer_stripes)) * unit_rows;
    const uint32_t rows = (stripe_units + (stripe < longer_stripes ? 1 : 0)) * unit_rows;
    return {static_cast<int>(batch), static_cast<int>(tile - batch * tokens.value()), 1,
            static_cast<int>(row),
            static_cast<int>(min(rows, static_cast<uint32_t>(params.w.rows) - row))};
  }
};

// Where x's 16 bytes number `octet` lie. Eight lanes read them together, 64 bytes apart.
__device__ __forceinline__ uint32_t x_offset(uint32_t octet) {
  return (octet ^ octet / 8 % 4) * kChunkBytes;
}

// x, after any norm, in the order in which codes unpack.
template <typename Element>
class RowOfX {
  static constexpr uint32_t kTurnBytes = kHalf * kChunkBytes;

 public:
  __device__ RowOfX(const RowConfig& config, uint32_t shared)
      : config_(config),
        shared_(shared),
        own_(shared + config.layout.x + x_offset(threadIdx.x) - threadIdx.x * kChunkBytes) {}

  __device__ bool is_normed() const { return config_.layout.norm_partials > 0; }

  __device__ void warm_l2() const {
    if (is_normed()) norm().warm_l2();
  }

  // With zeros to the end of the last slab.
  __device__ void fetch(const uint8_t* from) const {
    const uint32_t padded_bytes = config_.slabs * decode_row::kSlabK * 2;
#pragma unroll 1
    for (uint32_t at = threadIdx.x * kChunkBytes; at < padded_bytes; at += kTurnBytes) {
      ptx::copy_async(own_ + at, from + at, true, at >= bytes());
    }
    if (is_normed()) norm().copy_weight();
  }

  // The whole block calls, once each thread's own copies have arrived.
  __device__ void prepare() const {
    const auto store = [&](uint32_t at, const auto& values) {
      const auto octet = bit_cast<uint4>(values);
      uint32_t pairs[4] = {octet.x, octet.y, octet.z, octet.w};
      to_e2m1_order(pairs);
      ptx::store_shared(own_ + at, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    };
    if (is_normed()) {
      const uint32_t partials = shared_ + config_.layout.norm_partials;
      if (threadIdx.x < kHalf) norm().post(partials);
      __syncthreads();
      if (threadIdx.x < kHalf) norm().scale(partials, store);
    } else if (threadIdx.x < kHalf) {
#pragma unroll 1
      for (uint32_t at = threadIdx.x * kChunkBytes; at < bytes(); at += kTurnBytes) {
        store(at, ptx::load_shared<uint4>(own_ + at));
      }
    }
  }

 private:
  __device__ uint32_t bytes() const { return config_.pieces * 64; }
  __device__ SharedNorm<Element> norm() const {
    return {config_.fused.norm, own_ + threadIdx.x * kChunkBytes,
            shared_ + config_.layout.norm_weight};
  }

  const RowConfig& config_;
  uint32_t shared_;
  uint32_t own_;  // plus a byte of the row that is this thread's, gives its place
};

// A stripe is one run of rows in memory, or with gates and ups two. This is a thread's share of the
// codes or the scales of one, in aligned chunks.
struct Run {
  const uint8_t* from;
  uint32_t bytes;
  uint32_t index, threads;

  __device__ Run(const QuadView& view, const Work& work, RowView order)
      : from((threadIdx.x % 2 == 0 ? view.runs[0] : view.runs[1]) + view.offset(work)),
        bytes(static_cast<uint32_t>(work.rows) / kQuadRows * view.stride - view.padding +
              skew(from)),
        index(threadIdx.x % kHalf >> order.paired),
        threads(kHalf >> order.paired) {
    from -= skew(from);
  }

  __device__ static uint32_t skew(const uint8_t* at) {
    return reinterpret_cast<uintptr_t>(at) % kChunkBytes;
  }

  // Into L2; see prefetch_weights in decode.cuh.
  __device__ void prefetch(uint32_t most_bytes, uint32_t unused) const {
    const uint32_t at = index * 256;
    ptx::copy_async(unused + threadIdx.x * kChunkBytes, from + at,
                    at + kChunkBytes <= min(bytes, most_bytes), false);
  }

  __device__ void fetch(uint32_t to) const {
#pragma unroll 1
    for (uint32_t at = index * kChunkBytes; at < bytes; at += threads * kChunkBytes) {
      ptx::copy_async_part(to + at, from + at, static_cast<int>(min(bytes - at, kChunkBytes)));
    }
  }
};

// A lane's way through the stripe, and its four pieces of the weight at each turn.
template <typename W, typename Element>
class Quads {
 public:
  using LanePiece = Piece<W, Element>;
  static constexpr uint32_t kPieceScales = LanePiece::kColumns / W::kBlock;

  __device__ Quads(const RowConfig& config, const Work& work, uint32_t shared)
      : config_(config),
        own_(shared + threadIdx.x * kChunkBytes),
        quads_(static_cast<uint32_t>(work.rows) / kQuadRows),
        quad_(threadIdx.x / 4 * config.slabs_inverse >> 16),
        piece_(threadIdx.x - quad_ * 4 * config.slabs),
        codes_(ptx::keep(config.codes.runs[0] + config.codes.offset(work))) {
#pragma unroll
    for (uint32_t r = 0; r < kQuadRows; ++r) {
      const uint8_t* run = config.scales.runs[r % 2];
      scales_[r] = shared + config.scale_rows[r] + Run::skew(run + config.scales.offset(work));
    }
  }

  __device__ uint32_t piece() const { return piece_; }

  __device__ void advance() {
    quad_ += config_.turn_quads;
    piece_ += config_.turn_pieces;
    if (piece_ >= 4 * config_.slabs) piece_ -= 4 * config_.slabs, ++quad_;
  }

  // Codes past K are zeros.
  __device__ void fetch() const {
    const uint32_t at = quad_ * (config_.codes.stride / kChunkBytes) + piece_;
    const uint8_t* first = ptx::keep(codes_ + uint64_t{at} * kChunkBytes);
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      ptx::copy_async(own_ + r * kThreads * kChunkBytes,
                      r == 0 ? first : first + config_.code_rows[r], quad_ < quads_,
                      piece_ >= config_.pieces);
    }
    ptx::commit_copies();
  }

  // Past K a row repeats its last scale, since zeros would not cancel the next row's NaN.
  __device__ void load(LanePiece (&pieces)[kQuadRows]) const {
    const uint32_t at = min(quad_, quads_ - 1) * config_.scales.stride +
                        min(piece_, config_.pieces - 1) * kPieceScales;
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      pieces[r].scales = ptx::load_shared<typename LanePiece::ScaleBits>(scales_[r] + at);
    }
    ptx::wait_for_copies<0>();
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      pieces[r].set(ptx::load_shared<uint4>(own_ + r * kThreads * kChunkBytes));
    }
  }

 private:
  const RowConfig& config_;
  uint32_t scales_[kQuadRows] = {};
  uint32_t own_, quads_, quad_, piece_;
  const uint8_t* codes_;
};

// One turn. The sums of the lane's slab are right in the lanes that hold mma.sync's diagonal.
template <typename W, typename Element>
__device__ __forceinline__ float4 multiply(Quads<W, Element>& quads, uint32_t x, bool is_odd) {
  using LanePiece = Piece<W, Element>;
  LanePiece pieces[kQuadRows];
  const uint32_t x_at = x_offset(4 * quads.piece());
  quads.load(pieces);
  quads.advance();
  float sums[2][4] = {};
  const auto run = [&](auto has_small_scales) {
    constexpr bool kSmall = decltype(has_small_scales)::value;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const auto b = ptx::load_shared<uint4>(x + (x_at ^ index * kChunkBytes));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        uint32_t top[4];
        uint32_t bottom[4];
        pieces[2 * r].template unpack<false, kSmall>(index, top);
        pieces[2 * r + 1].template unpack<false, kSmall>(index, bottom);
        ptx::mma<Element>(sums[r], {top[0], bottom[0], top[1], bottom[1]}, b.x, b.y);
        ptx::mma<Element>(sums[r], {top[2], bottom[2], top[3], bottom[3]}, b.z, b.w);
      }
      if (index == 0) quads.fetch();  // the last codes are in registers by now
    }
  };
  if constexpr (LanePiece::kHasShortcut) {
    const uint32_t largest =
        max(max(pieces[0].scales, pieces[1].scales), max(pieces[2].scales, pieces[3].scales));
    if (__builtin_expect(__all_sync(kWholeWarp, largest <= LanePiece::kLargestSmallScale), 1)) {
      run(std::true_type{});
    } else {
      run(std::false_type{});
    }
  } else {
    run(std::false_type{});
  }
  return {is_odd ? sums[0][1] : sums[0][0], is_odd ? sums[0][3] : sums[0][2],
          is_odd ? sums[1][1] : sums[1][0], is_odd ? sums[1][3] : sums[1][2]};
}

// A thread's output. Its terms are loaded early, since nothing overlaps the end.
template <typename X>
class RowOutput {
 public:
  __device__ RowOutput(const LinearParams& params, const RowConfig& config, const Work& work)
      : params_(params), config_(config), work_(work) {
    if (!is_live()) return;
    column_ = OutputColumn(params, work.batch, config.fused.order.stored(column()));
    c_ = element_of(params.c, work.batch, work.first_token, column());
  }

  // The whole block calls, once it has stored its sums as [quad][slab][row].
  __device__ void write(uint32_t sums, float factor) const {
    const Matrix& out = params_.out;
    const Fused& fused = config_.fused;
    const bool has_rows = __any_sync(kWholeWarp, is_live());
    uint8_t* to = nullptr;
    if (has_rows)
      to = ptx::keep(
          output_address(out, work_.batch, work_.first_token, column() >> fused.output_shift));
    __syncthreads();
    if (!has_rows) return;
    const float token_scale = params_.x.global(work_.batch, work_.first_token);
    float value = column_.finish(params_, total(sums) * factor, token_scale);
    if (fused.ending == Ending::kActivation) {
      // As in Reducer::write_activated.
      const bool has_ups = fused.activation.gates != Gates::kAll;
      const float own = unpack<typename X::Element>(narrow_pair(X::kId, value, 0), 0);
      const float next = __shfl_xor_sync(kWholeWarp, own, 1);
      value = fused.activation(own, has_ups ? next : 1);
      if (is_live() && (!has_ups || row() % 2 == 0)) store_output(X::kId, to, value);
      return;
    }
    if (!is_live()) return;
    value = with_c(params_, c_, value);
    if (is_packed_output(out.format)) {
      pack_output(out, work_.batch, work_.first_token, column(), value,
                  out.global(work_.batch, work_.first_token));
    } else {
      store_output(out.format, to, value);
    }
  }

 private:
  __device__ static int row() { return static_cast<int>(threadIdx.x ^ kHalf); }
  __device__ int column() const { return work_.first_row + row(); }
  __device__ bool is_live() const { return row() < work_.rows; }

  // Each lane of a quad adds every fourth slab of all four rows, and the lanes then swap.
  __device__ float total(uint32_t sums) const {
    const uint32_t slabs = config_.slabs;
    const uint32_t first =
        sums + ((threadIdx.x ^ kHalf) / kQuadRows * slabs + threadIdx.x % 4) * kChunkBytes;
    const int own_slabs = is_live() ? static_cast<int>(slabs - threadIdx.x % 4) : 0;
    float4 sum{};
#pragma unroll 1
    for (int slab = 0; slab < static_cast<int>(slabs); slab += 16) {
      float4 parts[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::load_shared_if(slab + 4 * i < own_slabs, first + (slab + 4 * i) * kChunkBytes,
                            parts[i]);
      }
#pragma unroll
      for (const float4& part : parts) {
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
    }
    const auto join = [](int lane_bit, float low, float high) {
      const bool is_high = (threadIdx.x & lane_bit) != 0;
      return (is_high ? high : low) + __shfl_xor_sync(kWholeWarp, is_high ? low : high, lane_bit);
    };
    const float even = join(2, sum.x, sum.z);
    return join(1, even, join(2, sum.y, sum.w));
  }

  const LinearParams& params_;
  const RowConfig& config_;
  const Work& work_;
  OutputColumn column_;
  DenseValue c_;
};

// Where each SM is to have one block, the card's scheduler may yet give two to one that falls idle
// early, which doubles the kernel's time. So such blocks start with spare warps, and two don't fit
// into an SM's registers. The spare ones soon end, which makes room for the next kernel's block.
constexpr int kSpareThreads = 128;
#if __CUDA_ARCH__ >= 900
constexpr int kRegisters = 56;
#else
constexpr int kRegisters = 96;  // kernels don't overlap
#endif

template <typename X, typename W>
__global__ void MXMM_REGISTERS(kRegisters, kThreads + kSpareThreads)
    decode_row_kernel(const __grid_constant__ LinearParams params,
                      const __grid_constant__ RowConfig config) {
  using Element = typename X::Element;
  using LaneQuads = Quads<W, Element>;
  extern __shared__ __align__(128) uint8_t shared[];
  const uint32_t base = ptx::shared_address(shared);
  const uint32_t sums = base + config.layout.sums;
  const RowView order = config.fused.order;
  // The shuffle tells the compiler that a warp branches as one.
  const uint32_t warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp >= kThreads / 32) {
    ptx::wait_for_predecessor();
    return;
  }
  Work work = config.work(params);
  if (params.grouped() && !place<1>(params, config.fused, work)) return;

  const bool brings_x = warp < kHalf / 32;
  const RowOfX<Element> x(config, base);
  LaneQuads quads(config, work, base);
  const uint32_t slabs = static_cast<uint32_t>(work.rows) / kQuadRows * config.slabs;
  int slabs_left = static_cast<int>(slabs - warp * 8);
  const Run run(brings_x ? config.codes : config.scales, work, order);
  const uint8_t* source = ptx::keep(params.x.codes.row(work.batch, work.first_token));
  // These branches come last, or ptxas would move the work above past the wait.
  run.prefetch(config.prefetch_bytes, sums);
  if (brings_x) x.warm_l2();

  ptx::wait_for_predecessor();
  if (brings_x) {
    x.fetch(source);
  } else {
    run.fetch(base + config.layout.scales +
              (threadIdx.x & order.paired) * config.layout.scale_run_bytes);
  }
  ptx::commit_copies();
  quads.fetch();
  if (slabs_left <= config.lead_slabs) ptx::release_successor();
  const RowOutput<X> output(params, config, work);
  const uint32_t lane = threadIdx.x % 32;
  // The other lanes' places lie past the end.
  uint32_t to = ptx::keep(lane % 4 == lane / 8 ? threadIdx.x / 4 * kChunkBytes : 1U << 30);
  ptx::wait_for_copies<1>();
  x.prepare();
  __syncthreads();

#pragma unroll 1
  while (slabs_left > 0) {
    const float4 four = multiply(quads, base + config.layout.x, (to & kChunkBytes) != 0);
    ptx::store_shared_if(to < slabs * kChunkBytes, sums + to, four);
    to += kTurnSlabs * kChunkBytes;
    slabs_left -= kTurnSlabs;
    if (slabs_left <= config.lead_slabs) ptx::release_successor();
  }
  output.write(sums, LaneQuads::LanePiece::kFactor);
}

RowConfig configure(const LinearParams& params, const Problem& problem, const Plan& plan,
                    const Fusion& fusion) {
  const auto whole = [](int64_t value) { return static_cast<uint32_t>(value); };
  uint32_t unit_rows = kQuadRows;
  uint32_t stripes = plan.stripes;
  if (is_packed_output(params.out.format)) {  // a stripe must not cut its blocks
    unit_rows = decode_row::kLeastRows;
    const int64_t units = std::max<int64_t>(decode_row::stripe_rows(problem, plan) / unit_rows, 1);
    stripes = whole(ceil_div<int64_t>(problem.n, units * unit_rows));
  }
  const uint32_t units = whole(ceil_div<int64_t>(problem.n, unit_rows));
  const uint32_t slabs = whole(ceil_div<int64_t>(problem.k, decode_row::kSlabK));
  const Fused fused = fused_of(params, problem, plan, fusion);
  const RowView order = fused.order;
  RowConfig config{Divisor(stripes),
                   Divisor(dealt_tokens(params)),
                   unit_rows,
                   units / stripes,
                   units % stripes,
                   QuadView(params.w.codes, problem.k / 2, order),
                   QuadView(params.w.scales, problem.k / info(params.w.format).block, order),
                   {},
                   {},
                   slabs,
                   whole(problem.k / 32),
                   (1U << 16) / slabs + 1,
                   kTurnSlabs / slabs,
                   kTurnSlabs % slabs * 4,
                   whole(plan.prefetch_kib * int64_t{1024}) >> order.paired,
                   std::min(plan.lead, 1 << 20) * kTurnSlabs,
                   decode_row::layout_of(problem, plan, fusion.norm ? &*fusion.norm : nullptr),
                   fused};
  for (uint32_t r = 0; r < kQuadRows; ++r) {
    config.code_rows[r] = order.stored(r) * params.w.codes.row_stride;
    config.scale_rows[r] = config.layout.scales +
                           (r & order.paired) * config.layout.scale_run_bytes +
                           (r >> order.paired) * whole(params.w.scales.row_stride);
  }
  return config;
}

}  // namespace

void launch_decode_row(const Queue& queue, const LinearParams& params, const Problem& problem,
                       const Plan& plan, const Fusion& fusion) {
  const RowConfig config = configure(params, problem, plan, fusion);
  const int64_t blocks = dealt_batches(params, 1) * config.tokens.value() * config.stripes.value();
  const int spare = blocks <= queue.device->sms ? kSpareThreads : 0;
  const Grid grid{blocks, kThreads + spare, config.layout.bytes, plan.overlap};
  const bool is_bf16 = params.x.format == Format::kBf16;
  if (params.w.format == Format::kMxfp4 && is_bf16) {
    launch<decode_row_kernel<Bf16, Mxfp4>>(queue, grid, params, config);
  } else if (params.w.format == Format::kNvfp4 && is_bf16) {
    launch<decode_row_kernel<Bf16, Nvfp4>>(queue, grid, params, config);
  } else if (params.w.format == Format::kNvfp4 && params.x.format == Format::kFp16) {
    launch<decode_row_kernel<Fp16, Nvfp4>>(queue, grid, params, config);
  } else {
    throw std::logic_error("mxmm: the plan names a kernel that wasn't built");
  }
}

}  // namespace mxmm::cuda

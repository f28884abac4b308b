// What the host tells the one-row kernel, beside the product's parameters.
#pragma once

#include "kernels/decode/fused.cuh"
#include "kernels/divisor.cuh"
#include "plan/decode_row.h"

namespace mxmm::cuda::row {

using decode_row::kQuadRows;
using decode_row::kThreads;

constexpr int kTurnSlabs = kThreads / 4;
// The first half of the threads brings x in. The second brings the scales, and writes the outputs.
constexpr uint32_t kHalf = kThreads / 2;
static_assert(kHalf == kNormThreads);

// The codes or the scales, by quads.
struct QuadView {
  const uint8_t* runs[2] = {};  // the first row, and the first of the ups if those lie apart
  int64_t batch_stride;
  uint32_t stride;   // from a quad to the next
  uint32_t padding;  // after each row

  QuadView(const View& view, int64_t row_bytes, RowView order)
      : batch_stride(view.batch_stride),
        stride(static_cast<uint32_t>(view.row_stride * (kQuadRows >> order.paired))),
        padding(static_cast<uint32_t>(view.row_stride - row_bytes)) {
    runs[0] = view.data;
    runs[1] = view.row(0, order.stored(order.paired));
  }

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

inline RowConfig configure(const LinearParams& params, const Problem& problem, const Plan& plan,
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

}  // namespace mxmm::cuda::row

// Quantises rows to fp8 in one pass. A team of warps copies its row to shared memory, finds the
// greatest magnitude, and encodes from the copy. Registers would serve too, but loads into them
// need room in L1, and the matmul kernels on either side want all of that as shared memory.
//
// A row that shared memory can't hold goes through it in spans, all but the last of them twice.
#include <algorithm>

#include "kernels/divisor.cuh"
#include "kernels/layer/activation.cuh"
#include "kernels/layer/norm.cuh"
#include "kernels/quantize/activations.h"
#include "kernels/quantize/chunks.cuh"
#include "kernels/quantize/largest_scales.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kLeastThreads = 256;  // of many blocks, which start at a limited rate
constexpr int kMaximaBytes = kMaxThreads / kWarpLanes * sizeof(float);  // ahead of the rows
constexpr int kQuad = kPerWord<E4M3>;  // the values behind one word of codes
static_assert(kQuad * kWarpLanes == kInterleavedColumns);
static_assert(kLeastThreads <= kNormThreads, "a team that normalises has its block to itself");

struct Config {
  int padded_columns;
  int span;  // columns, in whole runs of kInterleavedColumns
  bool vectors;
  RowLayout layout;
  uint32_t searching_blocks;  // these come first, since they wait for memory the longest
  ScaleSearch search;
  Divisor team;  // its threads
  int teams;     // in a block
  int span_bytes;
  uint32_t all_rows;
  const int32_t* routes;  // see RowFeed
  uint32_t top_k;
  Activation activation;
  Norm norm;
};

// The `count` columns from `first` on of a team's row, and their place in shared memory.
template <typename In>
struct Span {
  static constexpr int kBytes = In::kBits / 8;
  static constexpr int kChunk = kChunkBytes / kBytes;
  using Values = Chunk<In, kChunk>;

  uint32_t shared;
  int first;
  int count;
  int thread, threads;  // of the team

  // On return each thread can read the chunks that it copied, which are those that it scans.
  __device__ void copy(const Matrix& x, const uint8_t* row, bool vectors) const {
    const int64_t stride = x.codes.column_stride;
    const int present = static_cast<int>(x.columns) - first;
    row += first * stride;
    const int whole = vectors ? min(count, present / kChunk * kChunk) : 0;
    int at = thread * kChunk;
#pragma unroll 1
    for (; at < whole; at += threads * kChunk) {
      ptx::copy_async_part(shared + at * kBytes, row + at * kBytes, kChunkBytes);
    }
    ptx::commit_copies();
#pragma unroll 1
    for (; at < count; at += threads * kChunk) {
      ptx::store_shared(shared + at * kBytes,
                        gather<In, kChunk>(row + at * stride, stride, present - at));
    }
    ptx::wait_for_copies<0>();
  }

  __device__ void activate(const ActivationJob& job, uint32_t row) const {
    const auto chunks =
        static_cast<uint32_t>(job.in.columns) / kChunk >> job.activation.inputs_log2();
#pragma unroll 2
    for (int at = thread * kChunk; at < count; at += threads * kChunk) {
      const uint32_t chunk = (first + at) / kChunk;
      ptx::store_shared(shared + at * kBytes,
                        chunk < chunks ? job.vector<In, false>(row, chunk, chunks) : Values{});
    }
  }

  // For a whole row, and a team that is a block of kNormThreads. The weight follows the row.
  __device__ void copy_normed(const Matrix& x, const uint8_t* row, const Norm& norm,
                              uint32_t partials) const {
    const SharedNorm<In> normed(norm, shared + thread * kChunkBytes, shared + count * kBytes);
    normed.copy_weight();
    copy(x, row, true);
    normed.post(partials);
    __syncthreads();
    normed.scale_in_place(partials);
  }

  // Raises `amax` to the greatest finite magnitude, and notes whether there are others.
  __device__ void scan(float& amax, bool& has_specials) const {
#pragma unroll 1
    for (int at = thread * kChunk; at < count; at += threads * kChunk) {
      const auto values = ptx::load_shared<Values>(shared + at * kBytes);
      float largest = chunk_amax(values);
      if (!is_finite(largest)) {
        has_specials = true;
        largest = 0;
#pragma unroll
        for (int i = 0; i < kChunk; ++i)
          largest = larger_magnitude(largest, finite_or_zero(values[i]));
      }
      amax = fmaxf(amax, largest);
    }
  }

  // A warp takes one run at a time, so a layout only decides which of its words a lane writes.
  template <typename Store, typename Encode>
  __device__ void encode(const Store& store, RowLayout layout, const Encode& word_of) const {
    const int lane = thread % kWarpLanes;
    const int word = layout == RowLayout::kInterleaved ? lane % 8 * 4 + lane / 8 : lane;
    int column = first + (thread - lane + word) * kQuad;
#pragma unroll 2
    for (int at = thread * kQuad; at < count; at += threads * kQuad, column += threads * kQuad) {
      store(column, word_of(ptx::load_shared<Chunk<In, kQuad>>(shared + at * kBytes)));
    }
  }
};

enum class Job : uint8_t { kPlain, kSorts, kActivates, kNorms };

template <typename In, Job Kind>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_rows_kernel(const Matrix x, const View codes, const View scales,
                         const __grid_constant__ Config config) {
  extern __shared__ __align__(128) uint8_t shared[];
  const uint32_t maxima = ptx::shared_address(shared);
  const uint32_t team = config.team.quotient(threadIdx.x);
  // Teams past the end repeat the last row.
  const uint32_t index =
      min((blockIdx.x - config.searching_blocks) * config.teams + team, config.all_rows - 1);
  const uint32_t batch = index / static_cast<uint32_t>(x.rows);
  const uint32_t row = index % static_cast<uint32_t>(x.rows);
  const uint8_t* values = x.codes.row(batch, row);
  Span<In> span{maxima + kMaximaBytes + team * config.span_bytes, 0, 0,
                static_cast<int>(config.team.remainder(threadIdx.x)),
                static_cast<int>(config.team.value())};
  const auto fill = [&] {
    if constexpr (Kind == Job::kActivates) {
      span.activate({x, config.activation}, row);
    } else if constexpr (Kind == Job::kNorms) {
      span.copy_normed(x, values, config.norm, maxima + kMaximaBytes - kNormPartialsBytes);
    } else {
      span.copy(x, values, config.vectors);
    }
  };
  ptx::wait_for_predecessor();
  ptx::release_successor();
  if (blockIdx.x < config.searching_blocks) {
    config.search.run(blockIdx.x);
    return;
  }
  const auto store = [&](const View& to, int byte, uint32_t word) {
    if constexpr (Kind == Job::kSorts) {
#pragma unroll 4
      for (uint32_t slot = 0; slot < config.top_k; ++slot) {
        const int32_t marked = config.routes[row * config.top_k + slot];
        *reinterpret_cast<uint32_t*>(to.row(0, marked < 0 ? ~marked : marked) + byte) = word;
      }
    } else {
      *reinterpret_cast<uint32_t*>(to.row(batch, row) + byte) = word;
    }
  };

  float amax = 0;
  bool has_specials = false;
  do {
    span.first += span.count;
    span.count = min(config.span, config.padded_columns - span.first);
    fill();
    span.scan(amax, has_specials);
  } while (span.first + span.count < config.padded_columns);

  const uint32_t lane = threadIdx.x % kWarpLanes;
  amax = warp_max(amax);
  if (lane == 0) ptx::store_shared(maxima + threadIdx.x / kWarpLanes * 4, amax);
  has_specials = __syncthreads_or(static_cast<int>(has_specials)) != 0;
  const uint32_t warps = span.threads / kWarpLanes;
  const uint32_t warp = team * warps + min(lane, warps - 1);
  amax = warp_max(__uint_as_float(ptx::load_shared<uint32_t>(maxima + warp * 4)));

  const float scale = global_scale_for(amax, E4M3::kMax);
  if (span.thread == 0) store(scales, 0, bit_cast<uint32_t>(scale));
  const auto store_codes = [&](int column, uint32_t word) { store(codes, column, word); };
  const float divisor = tamed(amax, scale);
  const float reciprocal = __frcp_rn(divisor);
  while (true) {
    if (!has_specials && divides_by_reciprocal(amax, divisor)) {
      span.encode(store_codes, config.layout, [&](const auto& quad) {
        return vector_encode<E4M3>(quad, divisor, reciprocal, false).words[0];
      });
    } else {
      span.encode(store_codes, config.layout, [&](const auto& quad) {
        uint32_t word = 0;
#pragma unroll
        for (int i = 0; i < kQuad; ++i) word |= element_code<E4M3>(quad[i], scale) << 8 * i;
        return word;
      });
    }
    if (Kind == Job::kNorms || span.first == 0) break;
    span.first -= config.span;
    span.count = config.span;
    __syncthreads();
    fill();
    __syncthreads();
  }
}

// A few rows take as many threads as they can use, for latency. Many take fewer each, so that an SM
// holds enough rows for some to be arriving while others are encoded.
int threads_for(const Device& device, int64_t rows, int chunks) {
  const bool few = rows <= 2 * int64_t{device.sms};
  const int most = rows <= device.sms ? kMaxThreads : kMaxThreads / 2;
  return std::clamp(ceil_div(chunks, (few ? 1 : 4) * kWarpLanes) * kWarpLanes, kWarpLanes, most);
}

}  // namespace

bool can_feed(const Device& device, const RowFeed& feed) {
  const Matrix& from = feed.from;
  const int bytes = info(from.format).code_bits / 8;
  if (feed.activation) {
    return has_vector_rows(from, kChunkBytes / bytes << feed.activation->inputs_log2(),
                           kChunkBytes);
  }
  if (!feed.norm) return true;
  const int64_t row = row_bytes(RowLayout::kInterleaved, from.columns) * bytes;
  return feed.norm->comes_in_chunks(from.format) && has_vector_rows(from, 1, kChunkBytes) &&
         kMaximaBytes + row + feed.norm->weight_bytes() <= device.shared_bytes;
}

void quantize_rows(const Queue& queue, const Matrix& x, const Matrix& out, RowLayout layout,
                   bool overlap, const Matrix& w, uint8_t* largest, const RowFeed* feed) {
  const RowFeed source = feed != nullptr ? *feed : RowFeed{x};
  const int64_t rows = source.from.batches * source.from.rows;
  if (rows == 0) return;
  const bool vectors = has_vector_rows(source.from, 1, kChunkBytes);
  const Device& device = *queue.device;
  const int bytes = info(x.format).code_bits / 8;
  const int span =
      (device.shared_bytes - kMaximaBytes) / (kInterleavedColumns * bytes) * kInterleavedColumns;
  const auto padded_columns = static_cast<int>(row_bytes(layout, x.columns));
  const int span_bytes = std::min(span, padded_columns) * bytes;
  const int team = source.norm ? kNormThreads : threads_for(device, rows, span_bytes / kChunkBytes);
  const int teams = rows > 2 * int64_t{device.sms} ? std::max(kLeastThreads / team, 1) : 1;
  const ScaleSearch search = largest != nullptr ? ScaleSearch(w, largest) : ScaleSearch();
  const int64_t searching_blocks = search.blocks(team * teams);
  const auto weight_bytes = static_cast<int>(source.norm ? source.norm->weight_bytes() : 0);
  const Grid grid{searching_blocks + ceil_div<int64_t>(rows, teams), team * teams,
                  kMaximaBytes + teams * span_bytes + weight_bytes, overlap};
  const Config config{padded_columns,
                      span,
                      vectors,
                      layout,
                      static_cast<uint32_t>(searching_blocks),
                      search,
                      Divisor(team),
                      teams,
                      span_bytes,
                      static_cast<uint32_t>(rows),
                      source.rows,
                      source.top_k,
                      source.activation.value_or(Activation{}),
                      source.norm.value_or(Norm{})};
  visit_dense(x.format, [&](auto type) {
    using In = decltype(type);
    const auto run = [&](auto kind) {
      launch<quantize_rows_kernel<In, decltype(kind)::value>>(queue, grid, source.from, out.codes,
                                                              out.global_scale, config);
    };
    if (source.norm) {
      run(std::integral_constant<Job, Job::kNorms>{});
    } else if (source.activation) {
      run(std::integral_constant<Job, Job::kActivates>{});
    } else if (source.rows != nullptr) {
      run(std::integral_constant<Job, Job::kSorts>{});
    } else {
      run(std::integral_constant<Job, Job::kPlain>{});
    }
  });
}

}  // namespace mxmm::cuda

#include "cpu/generation.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "formats/routes.h"

namespace mxmm::cpu {
namespace {

using Head = std::array<float, kMaxHeadSize>;

// Calls body(type, token, index) for each index below `each`.
template <typename Body>
void for_each_task(Format format, int64_t tokens, int64_t each, const Threads& threads,
                   const Body& body) {
  constexpr int64_t kTasksWorthAThread = 256;
  threads.run(tokens * each, kTasksWorthAThread, [&](int64_t begin, int64_t end) {
    visit_dense(format, [&](auto type) {
      for (int64_t at = begin; at < end; ++at) body(type, at / each, at % each);
    });
  });
}

void normalize(Head& head, uint32_t size, const float* weights, float eps) {
  const float squares = std::inner_product(head.begin(), head.begin() + size, head.begin(), 0.0F);
  const float factor = 1 / std::sqrt(squares / static_cast<float>(size) + eps);
  for (uint32_t i = 0; i < size; ++i) head[i] *= factor * weights[i];
}

void turn(Head& head, uint32_t half, const float* angles) {
  for (uint32_t i = 0; i < half; ++i) {
    const float first = head[i];
    head[i] = first * angles[i] - head[half + i] * angles[half + i];
    head[half + i] = head[half + i] * angles[i] + first * angles[half + i];
  }
}

int64_t drawn(const Pick& job, uint32_t row, float best) {
  std::vector<Pick::Candidate> kept(job.tokens);
  for (uint32_t token = 0; token < job.tokens; ++token)
    kept[token] = {job.logit(row, token), token};
  const auto better = [](const auto& a, const auto& b) { return a.is_after(b); };
  const auto last = kept.begin() + std::min(job.top_k, job.tokens) - 1;
  std::nth_element(kept.begin(), last, kept.end(), better);
  const float least = last->logit;
  const auto is_out = [&](const auto& each) {
    return each.logit < least || each.logit == -INFINITY;
  };
  kept.erase(std::remove_if(kept.begin(), kept.end(), is_out), kept.end());
  std::sort(kept.rbegin(), kept.rend(), better);
  float total = 0;
  for (const Pick::Candidate& each : kept) total += job.term(each.logit, best);
  float below = 0;
  uint64_t winner = 0;
  for (const Pick::Candidate& each : kept) {
    const float term = job.term(each.logit, best);
    below += term;
    if (below > job.cut * total || &each == &kept.back()) {
      winner = std::max(winner, job.draw(row, each.token, term));
    }
  }
  return Pick::token_of(winner);
}

}  // namespace

void rotate(const Rotation& job, const Threads& threads) {
  const auto body = [&](auto type, uint32_t token, uint32_t index) {
    using Type = decltype(type);
    constexpr int kBytes = Type::kBits / 8;
    const Rotation::Task task = job.task(token, index, job.head_size * kBytes);
    if (task.to == nullptr) return;
    Head head{};
    for (uint32_t i = 0; i < job.head_size; ++i) head[i] = load<Type>(task.from, kBytes, i);
    if (task.norm != nullptr) normalize(head, job.head_size, task.norm, job.eps);
    if (task.turns) {
      turn(head, job.turned / 2, reinterpret_cast<const float*>(job.angles.row(0, token)));
    }
    for (uint32_t i = 0; i < job.head_size; ++i) store_dense<Type>(task.to, i, head[i]);
  };
  for_each_task(job.format, job.tokens, job.tasks(), threads, body);
}

void merge(const Merge& job, const Threads& threads) {
  const auto body = [&](auto type, uint32_t token, uint32_t head) {
    using Type = decltype(type);
    float largest = job.sink(head);
    for (uint32_t span = 0; span < job.spans; ++span) {
      largest = std::max(largest, job.log_sum(job.row(token, span, head), head));
    }
    float total = softmax_term(job.sink(head), largest);
    Head sums{};
    const int64_t first = int64_t{head / job.members} * job.head_size;
    for (uint32_t span = 0; span < job.spans; ++span) {
      const int64_t row = job.row(token, span, head);
      const float share = softmax_term(job.log_sum(row, head), largest);
      if (share == 0) continue;
      total += share;
      for (uint32_t i = 0; i < job.head_size; ++i) {
        sums[i] += share * load<Type>(job.parts.row(0, row), Type::kBits / 8, first + i);
      }
    }
    const float factor = total == 0 ? 0 : 1 / total;
    for (uint32_t i = 0; i < job.head_size; ++i) {
      store_dense<Type>(job.out.row(0, token), int64_t{head} * job.head_size + i, sums[i] * factor);
    }
  };
  for_each_task(job.format, job.tokens, int64_t{job.groups} * job.members, threads, body);
}

void choose(const Choice& job, const Threads& threads) {
  const auto body = [&](auto type, int64_t token, int64_t) {
    const View& from = job.logits.codes;
    const auto logit = [&](int32_t id) {
      return load<decltype(type)>(from.row(0, token), from.column_stride, id);
    };
    std::array<int32_t, kMaxRouterWidth> ids{};
    int32_t* const first = ids.data();
    int32_t* const chosen = first + job.top_k;
    int32_t* const last = first + job.logits.columns;
    std::iota(first, last, 0);
    std::partial_sort(first, chosen, last, [&](int32_t a, int32_t b) {
      return std::pair(rank_of(logit(a)), b) > std::pair(rank_of(logit(b)), a);
    });
    const auto share = [&](int32_t id) { return softmax_term(logit(id), logit(ids[0])); };
    const float total = std::accumulate(first, job.renormalize ? chosen : last, 0.0F,
                                        [&](float sum, int32_t id) { return sum + share(id); });
    std::copy(first, chosen, job.ids + token * job.top_k);
    std::transform(first, chosen, job.weights + token * job.top_k,
                   [&](int32_t id) { return share(id) / total; });
  };
  for_each_task(job.logits.format, job.logits.rows, 1, threads, body);
}

void pick(const Pick& job) {
  for (uint32_t row = 0; row < job.rows; ++row) {
    uint64_t key = 0;
    for (uint32_t token = 0; token < job.tokens; ++token) {
      key = std::max(key, Pick::key(job.logit(row, token), token));
    }
    job.out[row] = Pick::token_of(key);
    const float best = job.logit(row, Pick::token_of(key));
    if (job.noise.data != nullptr) job.out[row] = std::isfinite(best) ? drawn(job, row, best) : -1;
  }
}

}  // namespace mxmm::cpu

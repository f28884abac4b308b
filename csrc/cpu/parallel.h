#pragma once

#include <cstdint>
#include <functional>

namespace mxmm::cpu {

// The caller's thread pool, so that the back end follows torch.set_num_threads without including
// torch. `run` splits [0, count) into ranges of at least `grain`; the body must not throw.
struct Threads {
  using Body = std::function<void(int64_t begin, int64_t end)>;
  int count;
  void (*run)(int64_t count, int64_t grain, const Body& body);
};

}  // namespace mxmm::cpu

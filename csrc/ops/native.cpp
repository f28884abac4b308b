#include "ops/native.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "kernels/blackwell/launch.h"
#include "kernels/blackwell/trial.h"
#include "kernels/capture.h"
#include "ops/native_check.h"
#include "ops/python.h"
#include "plan/blackwell_geometry.h"

namespace mxmm::ops {
namespace {

struct Card {
  std::once_flag introduced;
  Device device;
  std::once_flag checked;
  std::string finding;  // written before `status` leaves kUnchecked, and never again
  std::atomic<Native> status = Native::kAbsent;
};

Card& card_at(int device_index) {
  static std::array<Card, INT8_MAX + 1> cards;  // torch's device index is an int8
  return cards.at(device_index);
}

bool is_turned_off() {
  const char* setting = std::getenv("MXMM_BLACKWELL");  // NOLINT(concurrency-mt-unsafe)
  return setting != nullptr && std::string_view(setting) == "0";
}

void meet(Card& card, const Device& device) {
  card.device = device;
  // A card without clusters could not run the portable plans of an sm_120.
  if (blackwell_is_modelled() && device.has_clusters()) {
    card.device = {120, device.sms, 99 << 10, 100 << 10};
  }
  if constexpr (blackwell::kBuilt) {
    if (card.device.arch / 10 == 12 && blackwell::can_load()) {
      card.status = is_turned_off() ? Native::kOff : Native::kUnchecked;
    }
  }
}

// A program that has no use for the native kernels never launches one, not even to try it.
bool could_be_native(const Problem& problem) {
  return blackwell::takes(problem.x_format, problem.w_format);
}

// Other threads wait for the outcome. Returns whether the check failed in this call.
bool fails_check(Card& card, [[maybe_unused]] const cuda::Queue& queue) {
  bool failed = false;
  if constexpr (blackwell::kBuilt) {
    if (cuda::is_capturing(queue)) return false;
    std::call_once(card.checked, [&] {
      Comparison comparison = compare_native_with_portable(card.device, queue.device_index);
      card.finding = std::move(comparison.finding);
      card.status = comparison.agreed ? Native::kAgreed : Native::kDisagreed;
      failed = !comparison.agreed;
    });
  }
  return failed;
}

}  // namespace

const Device& introduce(const Device& device, int device_index) {
  Card& card = card_at(device_index);
  std::call_once(card.introduced, meet, card, device);
  return card.device;
}

Device device_for(const cuda::Queue& queue, const Problem& problem) {
  Card& card = card_at(queue.device_index);
  if (card.status == Native::kUnchecked && could_be_native(problem) && fails_check(card, queue)) {
    // Only now, with no thread waiting for this one, is it safe to wait for the GIL.
    warn("mxmm's native Blackwell kernels failed their check on cuda:" +
         std::to_string(queue.device_index) + ": " + card.finding +
         ". The portable kernels are used in their place. Please report the output of "
         "`python -m mxmm`; MXMM_BLACKWELL=0 skips the check and this warning");
  }
  Device device = *queue.device;
  device.block_scaled_mma = card.status == Native::kAgreed;
  return device;
}

std::pair<Native, std::string> native_status(int device_index) {
  const Card& card = card_at(device_index);
  const Native status = card.status;
  const bool checked = status == Native::kAgreed || status == Native::kDisagreed;
  return {status, checked ? card.finding : ""};
}

bool blackwell_is_modelled() {
  if constexpr (blackwell::kBuilt) return blackwell::is_modelled();
  return false;
}

}  // namespace mxmm::ops

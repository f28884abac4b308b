// The stable ABI says only that a call failed. So a failed allocation is repeated from Python,
// where torch raises its own exception, with its own text.
#include "ops/memory.h"

#include <torch/csrc/stable/ops.h>

#include <iostream>
#include <streambuf>
#include <string>

namespace mxmm::ops {
namespace {

// Before release 2.13 the ABI also writes the exception to std::cerr, with all its C++ frames. This
// stands before that stream's buffer, and holds back what a thread writes while it allocates.
// Raising torch's log level instead would silence the other threads too.
class LogGate : public std::streambuf {
 public:
  // Returns whether `attempt` succeeded, and drops what it wrote if not.
  template <typename Attempt>
  static bool quietly(const Attempt& attempt) {
    if (installed == nullptr) return attempt();
    std::string text;
    std::string* const outer = std::exchange(held, &text);
    const bool succeeded = attempt();
    held = outer;
    if (succeeded && !text.empty()) std::cerr << text;
    return succeeded;
  }

 protected:
  std::streamsize xsputn(const char* text, std::streamsize count) override {
    if (held == nullptr) return next_->sputn(text, count);
    held->append(text, count);
    return count;
  }

  int_type overflow(int_type code) override {
    if (code == traits_type::eof()) return traits_type::not_eof(code);
    const char letter = traits_type::to_char_type(code);
    return xsputn(&letter, 1) == 1 ? code : traits_type::eof();
  }

  int sync() override { return next_->pubsync(); }

 private:
  // Never freed, since std::cerr outlasts every static object.
  static const LogGate* install() noexcept {
    constexpr uint64_t kFirstQuietRelease = 0x020d000000000000;
    if (aoti_torch_abi_version() >= kFirstQuietRelease || std::cerr.rdbuf() == nullptr) {
      return nullptr;
    }
    auto* gate = new (std::nothrow) LogGate;
    if (gate != nullptr) std::cerr.rdbuf(gate);
    return gate;
  }

  static const LogGate* const installed;
  static inline thread_local std::string* held = nullptr;
  std::streambuf* next_ = std::cerr.rdbuf();
};

const LogGate* const LogGate::installed = LogGate::install();

// A dtype that ops allocate, as the C interface numbers it.
struct Item {
  int32_t dtype;
  int64_t bytes;
};

Item item_of(ScalarType dtype) {
  if (dtype == ScalarType::BFloat16) return {aoti_torch_dtype_bfloat16(), 2};
  if (dtype == ScalarType::Half) return {aoti_torch_dtype_float16(), 2};
  if (dtype == ScalarType::Float) return {aoti_torch_dtype_float32(), 4};
  if (dtype == ScalarType::Int) return {aoti_torch_dtype_int32(), 4};
  if (dtype == ScalarType::Long) return {aoti_torch_dtype_int64(), 8};
  if (dtype == ScalarType::Char) return {aoti_torch_dtype_int8(), 1};
  if (dtype == ScalarType::Float8_e5m2) return {aoti_torch_dtype_float8_e5m2(), 1};
  STD_TORCH_CHECK(dtype == ScalarType::Byte, "mxmm has no tensors of ", dtype);
  return {aoti_torch_dtype_uint8(), 1};
}

int64_t bytes_of(const Tensor& like, Shape shape, int64_t item_bytes) {
  int64_t bytes = item_bytes;
  for (const int64_t size : shape) {
    if (!__builtin_mul_overflow(bytes, size, &bytes)) continue;
    raise_out_of_memory(std::string(like.is_cuda() ? "CUDA" : "CPU") +
                        " out of memory. Tried to allocate a tensor of shape " + to_text(shape) +
                        ", whose size overflows 64 bits");
  }
  return bytes;
}

}  // namespace

// Not through torch::stable::new_empty, which prints a failure in the later releases' headers.
Tensor new_tensor(const Tensor& like, Shape shape, std::optional<ScalarType> dtype) {
  Item item = item_of(dtype ? *dtype : like.scalar_type());
  AtenTensorHandle handle = nullptr;
  const bool allocated = LogGate::quietly([&] {
    return aoti_torch_aten_new_empty(like.get(), shape.data(), static_cast<int64_t>(shape.size()),
                                     &item.dtype, nullptr, nullptr, 0, nullptr,
                                     &handle) == AOTI_TORCH_SUCCESS;
  });
  if (allocated) return Tensor(handle);
  raise_unless_it_fits(bytes_of(like, shape, item.bytes), device_name(like));
  // Another thread has freed memory, or the cause lies elsewhere and should be heard.
  return torch::stable::new_empty(like, shape, dtype);
}

bool quietly(const std::function<bool()>& attempt) { return LogGate::quietly(attempt); }

Tensor contiguous_copy(const Tensor& tensor) {
  Tensor copy = new_tensor(tensor, tensor.sizes());
  torch::stable::copy_(copy, tensor);
  return copy;
}

}  // namespace mxmm::ops

// Runs programs with the native library, as native/running.py does in Python.
#pragma once

#include "interface.h"
#include "reader/manifest.h"
#include "runner/operators.h"

namespace modcache::detail {

// It must come before any other use of the library.
void open_native_library();
// With the library's message of this thread's latest failure.
[[noreturn]] void throw_native_error();

class NativeProgram {
 public:
  // Throws DamagedFileError unless the library takes the text and each call fits its operator.
  NativeProgram(const std::string& text, std::vector<Node> operators);
  NativeProgram(const NativeProgram&) = delete;

  ModcacheProgram* handle() const { return handle_.get(); }
  const ModcacheCounts& counts() const { return counts_; }
  // Takes over the operands of a call that has stopped at one of its operators.
  Tensors call_operator(const ModcacheStop& stop) const;

 private:
  Sizes named(const std::int64_t* sizes) const;

  std::unique_ptr<ModcacheProgram, void (*)(ModcacheProgram*)> handle_;
  ModcacheCounts counts_{};
  std::vector<Node> operators_;
  std::vector<OperatorCall> calls_;
};

// Programs that run in one call. Its values are numbered: the given tensors, then each stage's results.
class ProgramSequence {
 public:
  struct Stage {
    std::shared_ptr<const NativeProgram> program;
    std::vector<std::int64_t> reads;
    std::vector<std::int64_t> symbols;  // positions among the sequence's sizes
  };

  ProgramSequence(std::vector<Stage> stages, std::size_t given_count, std::size_t size_count,
                  const std::vector<std::int64_t>& results);
  explicit ProgramSequence(const std::shared_ptr<const NativeProgram>& by_itself);

  Tensors run(Tensors given, c10::IntArrayRef sizes) const;

 private:
  std::vector<Stage> stages_;
  std::size_t given_count_, size_count_, result_count_;
  std::shared_ptr<ModcacheSequence> handle_;
};

// The operators that end a preparation. `factors` may be undefined.
at::Tensor panels(const at::Tensor& weights, const at::Tensor& factors);
at::Tensor winograd_panels(const at::Tensor& panels);

}  // namespace modcache::detail

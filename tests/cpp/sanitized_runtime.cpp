// The native runtime under ASan and UBSan. It reads cases as tests/support/program_fuzzing.py writes them, and prints
// for each whether its program was "refused" by the reader, "failed" while it ran, or is "done".
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstring>
#include <iostream>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "interface.h"

namespace fuzzing {

using Numbers = std::vector<std::int64_t>;

std::int64_t read_number() {
  std::int64_t number = 0;
  std::cin >> number;
  return number;
}

Numbers read_numbers() {
  Numbers numbers(read_number());
  for (std::int64_t& number : numbers) number = read_number();
  return numbers;
}

// Of the exact size, so that ASan sees a read past the end.
std::vector<char> read_text() {
  std::vector<char> text(read_number());
  std::cin.ignore().read(text.data(), text.size());
  return text;
}

// Tensors, as an array of handles and as the array of at::Tensor that the library takes.
struct Tensors {
  Tensors() = default;
  Tensors(const Tensors&) = delete;
  ~Tensors() {
    for (void* handle : handles) aoti_torch_delete_tensor_object(static_cast<AtenTensorHandle>(handle));
  }

  void add(void* handle) { handles.push_back(handle), array.push_back(*static_cast<void**>(handle)); }

  std::vector<void*> handles, array;
};

// With a seed of zero it holds zeros, which are valid as indices. Otherwise it holds random bytes.
void* read_tensor(std::int64_t seed) {
  const std::int64_t dtype = read_number();
  const Numbers shape = read_numbers(), strides = read_numbers();
  AtenTensorHandle tensor;
  void* data;
  std::int64_t bytes;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype, aoti_torch_device_type_cpu(), 0,
                               &tensor) ||
      aoti_torch_get_data_ptr(tensor, &data) || aoti_torch_get_storage_size(tensor, &bytes)) {
    throw std::runtime_error("torch cannot make a tensor of the case");
  }
  std::minstd_rand random(seed);
  if (!seed && data) std::memset(data, 0, bytes);
  for (std::int64_t n = 0; seed && data && n < bytes; ++n)
    static_cast<char*>(data)[n] = random() & (dtype == aoti_torch_dtype_bool() ? 1 : 255);
  return tensor;
}

// Each operator that is left to the host gives back its first operand.
int run(const ModcacheSequence* sequence, const Numbers& sizes, const Tensors& given, std::int64_t result_count) {
  std::vector<ModcacheOwnedTensor> results(result_count);
  ModcacheStop stop;
  int status = modcache_run(sequence, sizes.data(), given.array.data(), results.data(), nullptr, false, &stop);
  while (status == MODCACHE_NEEDS_OPERATOR) {
    Tensors operands;
    for (std::int64_t n = 0; n < stop.operand_count; ++n) operands.add(stop.operands[n]);
    status = modcache_resume(&stop, operands.array.data(), !operands.array.empty());
  }
  Tensors returned;
  for (std::int64_t n = 0; status == MODCACHE_DONE && n < result_count; ++n) returned.add(results[n]);
  return status;
}

const char* outcome_of_next_case() {
  const std::vector<char> text = read_text();
  std::vector<std::vector<char>> bindings(read_number());
  for (std::vector<char>& binding : bindings) binding = read_text();
  const Numbers sizes = read_numbers();
  const std::int64_t seed = read_number(), given_count = read_number();
  Tensors given;
  for (std::int64_t n = 0; n < given_count; ++n) given.add(read_tensor(seed));

  const std::shared_ptr<ModcacheProgram> program(modcache_load_program(text.data(), text.size()),
                                                 modcache_free_program);
  if (!program) return "refused";
  for (std::size_t n = 0; n < bindings.size(); ++n) {
    const std::string binding(bindings[n].begin(), bindings[n].end());
    if (!binding.empty() && modcache_bind_operator(program.get(), n, binding.c_str())) return "refused";
  }
  const std::int64_t result_count = modcache_counts(program.get()).results;
  Numbers wiring(given_count + sizes.size() + result_count);
  std::iota(wiring.begin(), wiring.begin() + given_count, 0);
  std::iota(wiring.begin() + given_count, wiring.end() - result_count, 0);
  std::iota(wiring.end() - result_count, wiring.end(), given_count);
  ModcacheProgram* const programs[] = {program.get()};
  const std::shared_ptr<ModcacheSequence> sequence(
      modcache_join(programs, 1, given_count, sizes.size(), result_count, wiring.data(), wiring.size()),
      modcache_free_sequence);
  if (!sequence) return "refused";
  return run(sequence.get(), sizes, given, result_count) == MODCACHE_DONE ? "done" : "failed";
}

}  // namespace fuzzing

int main() {
  std::ios::sync_with_stdio(false);
  if (modcache_open()) return std::cerr << modcache_error() << std::endl, 1;
  while (!(std::cin >> std::ws).eof()) std::cout << fuzzing::outcome_of_next_case() << std::endl;
}

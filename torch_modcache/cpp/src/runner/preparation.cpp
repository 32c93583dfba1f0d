#include "runner/preparation.h"

#include <cstring>

#include "reader/container.h"
#include "runner/interpreter.h"

namespace modcache::detail {
namespace {

void wipe(const c10::Storage& storage) { explicit_bzero(storage.mutable_data(), storage.nbytes()); }

// All views of the storage move with it.
void keep_out_of_core_dumps(const c10::Storage& storage) {
  auto* const memory = new Member(private_memory(storage.nbytes()));
  std::memcpy(memory->data.get(), storage.data(), storage.nbytes());
  wipe(storage);
  storage.set_data_ptr_noswap(
      {memory->data.get(), memory, [](void* one) { delete static_cast<Member*>(one); }, c10::kCPU});
}

}  // namespace

Tensors prepare_weights(const Preparation& preparation, const Tensors& weights, c10::Device device) {
  Tensors on_the_way;
  Tensors prepared = interpreter_for(preparation.graph, device.str(), device, &on_the_way)(weights);
  std::set<const c10::StorageImpl*> seen;
  const auto is_new = [&](const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_cpu() && tensor.has_storage() && tensor.storage().nbytes() &&
           seen.insert(tensor.storage().unsafeGetStorageImpl()).second;
  };
  for (const at::Tensor& weight : weights) seen.insert(weight.storage().unsafeGetStorageImpl());
  for (std::size_t n = 0; n < prepared.size(); ++n) {
    prepared[n] = conform(prepared[n], preparation.graph.output_specs[n], {});
    if (is_new(prepared[n])) keep_out_of_core_dumps(prepared[n].storage());
  }
  for (const at::Tensor& tensor : on_the_way) {
    if (is_new(tensor)) wipe(tensor.storage());  // freed memory is dumped too
  }
  return prepared;
}

}  // namespace modcache::detail

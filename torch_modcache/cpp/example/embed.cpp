// Prints the vector that a packed text model gives the last of some tokens.
#include <ATen/ops/tensor.h>
#include <modcache/model.h>

#include <iostream>

int main(int count, char** arguments) {
  if (count < 4) {
    std::cerr << "usage: embed MODEL_FILE KEY_FILE TOKEN...\n";
    return 2;
  }
  try {
    const auto model = modcache::Model::load(arguments[1], modcache::Key::from_file(arguments[2]));

    std::vector<std::int64_t> tokens;
    for (int n = 3; n < count; ++n) tokens.push_back(std::stoll(arguments[n]));
    const auto outputs = model.run({at::tensor(tokens).unsqueeze(0)});

    for (const auto& part : model.subgraphs())
      std::cerr << part.name << ": " << part.backend << " from a " << part.loaded_from << "\n";
    const at::Tensor vector = outputs[0][0][-1].contiguous();
    for (std::int64_t n = 0; n < vector.numel(); ++n) std::cout << vector.data_ptr<float>()[n] << "\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}

// The reader alone, under ASan and UBSan. Prints "ok" or the name of our error for each line of input, and dies of any
// other. A line is an encrypted file's path, or four paths: those of a model's members, decrypted.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "error_name.h"
#include "modcache/errors.h"
#include "reader/container.h"
#include "reader/manifest.h"

using namespace modcache::detail;

void evaluate_sizes(const Manifest& manifest) {
  for (const Plan& plan : manifest.plans) {
    for (const Expression& condition : plan.conditions) condition.holds(plan.examples), condition.shown();
    for (const PlannedSubgraph& subgraph : plan.subgraphs) {
      for (const TensorSpec& spec : manifest.graphs.at(subgraph.graph).output_specs)
        all_hold(spec.strides, plan.examples);
    }
  }
}

// Of the exact size, so that ASan sees a read past the end.
std::vector<char> contents_of(const std::string& path) {
  std::vector<char> contents(std::filesystem::file_size(path));
  std::ifstream(path, std::ios::binary).read(contents.data(), contents.size());
  return contents;
}

int main(int count, char** arguments) {
  const auto key = modcache::Key::from_file(arguments[1]);
  std::vector<modcache::VerifyKey> trusted;
  if (count > 2) trusted.push_back(modcache::VerifyKey::from_file(arguments[2]));
  for (std::string line; std::getline(std::cin, line);) {
    std::vector<std::vector<char>> files;
    std::istringstream paths(line);
    for (std::string path; std::getline(paths, path, '\t');) files.push_back(contents_of(path));
    const auto view = [&](std::size_t n) { return std::string_view(files.at(n).data(), files.at(n).size()); };
    try {
      if (files.size() == 1) {
        const Members all = decrypt_model(Source::of_bytes(view(0)), key, trusted);
        evaluate_sizes(Manifest::parse(all.manifest.view(), all.graphs.view(), all.code.view(), all.weights.view()));
      } else {
        evaluate_sizes(Manifest::parse(view(0), view(1), view(2), view(3)));
      }
      std::cout << "ok" << std::endl;
    } catch (const modcache::Error& error) {
      std::cout << error_name(error) << std::endl;
    }
  }
}

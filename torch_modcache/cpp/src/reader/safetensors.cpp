#include "reader/safetensors.h"

#include <algorithm>
#include <utility>

#include "reader/fields.h"

namespace modcache::detail {
namespace {

constexpr std::size_t kLengthBytes = 8, kMostIndexBytes = 100'000'000, kMostDimensions = 64;

// Torch's name, and the bytes of one of its elements.
const std::map<std::string, std::pair<std::string, std::size_t>> kDtypes = {{"BOOL", {"bool", 1}},
                                                                            {"U8", {"uint8", 1}},
                                                                            {"I8", {"int8", 1}},
                                                                            {"U16", {"uint16", 2}},
                                                                            {"I16", {"int16", 2}},
                                                                            {"U32", {"uint32", 4}},
                                                                            {"I32", {"int32", 4}},
                                                                            {"U64", {"uint64", 8}},
                                                                            {"I64", {"int64", 8}},
                                                                            {"F16", {"float16", 2}},
                                                                            {"BF16", {"bfloat16", 2}},
                                                                            {"F32", {"float32", 4}},
                                                                            {"F64", {"float64", 8}},
                                                                            {"C64", {"complex64", 8}},
                                                                            {"F8_E4M3", {"float8_e4m3fn", 1}},
                                                                            {"F8_E5M2", {"float8_e5m2", 1}},
                                                                            {"F8_E4M3FNUZ", {"float8_e4m3fnuz", 1}},
                                                                            {"F8_E5M2FNUZ", {"float8_e5m2fnuz", 1}},
                                                                            {"F8_E8M0", {"float8_e8m0fnu", 1}},
                                                                            {"F4", {"float4_e2m1fn_x2", 1}}};

}  // namespace

std::map<std::string, StoredTensor> index_tensors(std::string_view file) {
  require(file.size() >= kLengthBytes, "index of weights");
  const std::size_t length = little_endian(file.substr(0, kLengthBytes));
  require(length <= std::min(kMostIndexBytes, file.size() - kLengthBytes), "index of weights");
  Json index = parse_object(file.substr(kLengthBytes, length), "index of weights");
  index.erase("__metadata__");

  const std::size_t base = kLengthBytes + length, size = file.size() - base;
  std::map<std::string, StoredTensor> tensors;
  std::vector<std::pair<std::size_t, std::size_t>> spans;
  for (const auto& entry : index.items()) {
    const auto dtype = kDtypes.find(as_text(field(entry.value(), "dtype"), "dtype"));
    require(dtype != kDtypes.end(), "dtype");
    const auto& [name, element_bytes] = dtype->second;
    double elements = dtype->first == "F4" ? 0.5 : 1;  // safetensors counts its values, and torch their pairs
    for (const Json& dimension : as_list(field(entry.value(), "shape"), "sizes", 0, kMostDimensions)) {
      elements *= as_integer(dimension, "size", 0, 1ULL << 48);
    }
    const Json& offsets = as_list(field(entry.value(), "data_offsets"), "offsets", 2, 2);
    const std::size_t start = as_integer(offsets[0], "offset", 0, size),
                      stop = as_integer(offsets[1], "offset", start, size);
    require(elements * element_bytes == stop - start, "shape of a weight");
    tensors[entry.key()] = {name, base + start, (stop - start) / element_bytes};
    spans.emplace_back(start, stop);
  }
  std::sort(spans.begin(), spans.end());
  spans.emplace_back(size, size);
  std::size_t end = 0;
  for (const auto& [start, stop] : spans) {
    if (start != std::exchange(end, stop)) throw DamagedFileError("the file's weights overlap or leave gaps");
  }
  return tensors;
}

}  // namespace modcache::detail

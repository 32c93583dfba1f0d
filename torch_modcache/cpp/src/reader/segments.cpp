#include "reader/segments.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "modcache/errors.h"
#include "reader/crypto.h"

namespace modcache::detail {
namespace {

constexpr std::uint64_t kSegmentBytes = 1 << 20, kPlainBytes = kSegmentBytes - Decryptor::kTagBytes;
constexpr std::uint64_t kSaltBytes = 32, kNoncePrefixBytes = 7, kHeadBytes = 1 + kSaltBytes + kNoncePrefixBytes;
// A thread takes several segments at once, or two would clear the same huge page.
constexpr std::uint64_t kBatch = 8, kMostThreads = 8;
// Small enough to stay in the core's cache between the read and the cipher.
constexpr std::uint64_t kChunkBytes = 1 << 17;

std::uint64_t segment_count(std::uint64_t length) { return (length + kHeadBytes + kPlainBytes - 1) / kPlainBytes; }

std::string nonce_of(const std::string& head, std::uint64_t number, bool is_last) {
  std::string nonce = head.substr(1 + kSaltBytes);
  for (int shift = 24; shift >= 0; shift -= 8) nonce += static_cast<char>(number >> shift);
  return nonce + static_cast<char>(is_last);
}

}  // namespace

std::uint64_t sealed_length(std::uint64_t length) {
  return kHeadBytes + length + Decryptor::kTagBytes * segment_count(length);
}

std::string decrypt_stream(const Key& key, std::string_view context, const Source& source, std::uint64_t start,
                           char* plain, std::uint64_t length, bool hashed) {
  const std::string head = source.read(start, kHeadBytes);
  if (head[0] != kHeadBytes) throw DamagedFileError("the file's contents are damaged at their start");
  const Key stream_key = derive(key, context, head.substr(1, kSaltBytes));
  const std::uint64_t count = segment_count(length), chunk_bytes = hashed ? kPlainBytes : kChunkBytes;
  std::vector<std::string> hashes(hashed ? count : 0);

  const auto decrypt_segment = [&](std::uint64_t number, Decryptor& cipher, char* scratch) {
    // The stream's head takes its room from the first segment.
    std::uint64_t done = std::max(number * kPlainBytes, kHeadBytes) - kHeadBytes;
    const std::uint64_t stop = std::min(length, (number + 1) * kPlainBytes - kHeadBytes);
    cipher.start(nonce_of(head, number, number == count - 1));
    std::uint64_t size = 0;
    do {
      size = std::min(chunk_bytes, stop - done);
      source.read_into(scratch, start + kHeadBytes + number * Decryptor::kTagBytes + done, size + Decryptor::kTagBytes);
      cipher.update({scratch, size}, plain + done);
    } while ((done += size) < stop);
    if (hashed) hashes[number] = sha256({scratch, size + Decryptor::kTagBytes});
    if (!cipher.finish({scratch + size, Decryptor::kTagBytes})) {
      throw DamagedFileError("the file's contents are damaged, in segment " + std::to_string(number));
    }
  };

  std::atomic<std::uint64_t> next = 0;
  const auto work = [&] {
    Decryptor cipher(stream_key);
    std::vector<char> scratch(std::min(chunk_bytes, length) + Decryptor::kTagBytes);
    try {
      for (std::uint64_t first; (first = next.fetch_add(kBatch)) < count;) {
        for (auto number = first; number < std::min(count, first + kBatch); ++number) {
          decrypt_segment(number, cipher, scratch.data());
        }
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  const auto threads = std::min<std::uint64_t>({std::thread::hardware_concurrency(), kMostThreads, count / kBatch + 1});
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < threads) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (auto& helper : helpers) helper.get();

  std::string all = sha256(head);
  for (const std::string& hash : hashes) all += hash;
  return all;
}

}  // namespace modcache::detail

#include "reader/source.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "modcache/errors.h"

namespace modcache::detail {

Source Source::of_file(const std::filesystem::path& path) {
  std::FILE* const opened = std::fopen(path.c_str(), "rbe");
  const std::shared_ptr<std::FILE> file(opened, [](std::FILE* open) { return open && std::fclose(open); });
  const off_t size = file ? lseek(fileno(opened), 0, SEEK_END) : -1;
  if (size < 0) throw std::system_error(errno, std::generic_category(), "cannot read " + safe_to_show(path));
  return {static_cast<std::uint64_t>(size), [file](char* target, std::uint64_t offset, std::size_t length) {
            for (std::size_t filled = 0; filled < length;) {
              const ssize_t count = pread(fileno(file.get()), target + filled, length - filled, offset + filled);
              if (count == 0) throw DamagedFileError("the file is cut short");
              if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category(), "cannot read");
              if (count > 0) filled += count;
            }
          }};
}

Source Source::of_bytes(std::string_view bytes) {
  return {bytes.size(), [bytes](char* target, std::uint64_t offset, std::size_t length) {
            if (offset > bytes.size() || length > bytes.size() - offset)
              throw DamagedFileError("the file is cut short");
            bytes.copy(target, length, offset);
          }};
}

std::string Source::read(std::uint64_t offset, std::size_t length) const {
  std::string bytes(length, '\0');
  read_into(bytes.data(), offset, length);
  return bytes;
}

std::string safe_to_show(const std::filesystem::path& path) {
  for (const char* secret : {"modcache-key-", "modcache-private-", "modcache-signing-"}) {
    if (path.string().find(secret) != std::string::npos) return "(a key was given where a path belongs)";
  }
  return path.string();
}

}  // namespace modcache::detail

#include "runner/library_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <map>
#include <mutex>
#include <system_error>

#include "modcache/errors.h"
#include "reader/crypto.h"

namespace modcache::detail {
namespace {

[[noreturn]] void give_up_on(int descriptor, const char* action) {
  const int cause = errno;
  if (descriptor >= 0) close(descriptor);
  throw std::system_error(cause, std::generic_category(), action);
}

int unnamed_temporary_file() {
  std::string path = std::filesystem::temp_directory_path() / "modcache-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  // The name goes before the first byte comes.
  if (descriptor < 0 || unlink(path.c_str()) != 0) give_up_on(descriptor, "cannot make a temporary file");
  return descriptor;
}

LibraryFile create_library_file(std::string_view library, bool allow_temporary_file) {
  int descriptor = memfd_create("modcache", MFD_CLOEXEC);
  const bool in_memory = descriptor >= 0;
  if (!in_memory && !allow_temporary_file) {
    throw NoMemoryFileError("native code needs a file, and none can be made in memory (" +
                            std::generic_category().message(errno) + "); set allow_temporary_file or allow_graphs");
  }
  if (!in_memory) descriptor = unnamed_temporary_file();
  while (!library.empty()) {
    const ssize_t count = write(descriptor, library.data(), library.size());
    if (count < 0 && errno != EINTR) give_up_on(descriptor, "cannot write native code");
    if (count > 0) library.remove_prefix(count);
  }
  return {"/proc/self/fd/" + std::to_string(descriptor), in_memory ? "memory file" : "temporary file"};
}

}  // namespace

LibraryFile library_file(std::string_view library, bool allow_temporary_file) {
  // Never closed: dlopen knows a library by its path, and would take the next user of the number for it.
  // So equal libraries share one, and loading a model again and again uses up nothing.
  static std::map<std::string, LibraryFile> files;
  static std::mutex mutex;
  const std::string digest = sha256(library);
  const std::lock_guard lock(mutex);
  if (!files.count(digest)) files.emplace(digest, create_library_file(library, allow_temporary_file));
  return files.at(digest);
}

}  // namespace modcache::detail

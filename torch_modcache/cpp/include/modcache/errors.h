// The errors that callers can catch. Those that Python also has bear the same names.
#pragma once

#include <stdexcept>

namespace modcache {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The key does not open the file, or is no key at all.
struct WrongKeyError : Error {
  using Error::Error;
};

// The file's time is over.
struct ExpiredError : Error {
  using Error::Error;
};

// The file is not as it was written.
struct DamagedFileError : Error {
  using Error::Error;
};

// The file is of another kind, or of a newer format.
struct UnsupportedFileError : DamagedFileError {
  using DamagedFileError::DamagedFileError;
};

// The file is not signed by a trusted key.
struct SignatureError : DamagedFileError {
  using DamagedFileError::DamagedFileError;
};

// The model has no plan for these arguments.
struct InputMismatchError : Error {
  using Error::Error;
};

// The packed code cannot run here. Options::allow_graphs gets round all of these.
struct UnfitCodeError : Error {
  using Error::Error;
};

struct CpuFeatureError : UnfitCodeError {
  using UnfitCodeError::UnfitCodeError;
};

struct TorchVersionError : UnfitCodeError {
  using UnfitCodeError::UnfitCodeError;
};

// The system has no anonymous memory files, and Options::allow_temporary_file is not set.
struct NoMemoryFileError : UnfitCodeError {
  using UnfitCodeError::UnfitCodeError;
};

// No device is left that can run a subgraph.
struct NoDeviceError : Error {
  using Error::Error;
};

}  // namespace modcache

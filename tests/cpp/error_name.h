#pragma once

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <string>

inline std::string error_name(const std::exception& error) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(typeid(error).name(), nullptr, nullptr, nullptr), std::free);
  return std::string(name.get()).substr(std::string(name.get()).rfind(':') + 1);
}

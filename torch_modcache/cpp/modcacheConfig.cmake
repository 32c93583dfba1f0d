# Defines modcache::modcache, a static library that is built with your project, against your libtorch.
# It needs modcache::native, the package's own prebuilt library, which is the one file to ship with your program.
include(CMakeFindDependencyMacro)

# Unless your project has found libtorch already. Torch's own package is not used for it, since that demands the CUDA
# toolkit with every CUDA build, and those are what pip installs.
if(TARGET torch)
  set(_modcache_torch torch)
elseif(NOT TARGET modcache::libtorch)
  set(Torch_DIR "${CMAKE_CURRENT_LIST_DIR}/../../torch/share/cmake/Torch" CACHE PATH "Holds TorchConfig.cmake")
  if(NOT EXISTS "${Torch_DIR}/TorchConfig.cmake")
    message(FATAL_ERROR "No libtorch at ${Torch_DIR}. Name one with -DTorch_DIR=.../share/cmake/Torch")
  endif()
  get_filename_component(_modcache_root "${Torch_DIR}/../../.." ABSOLUTE)
  set(_modcache_torch modcache::libtorch)
  add_library(modcache::libtorch INTERFACE IMPORTED)
  target_include_directories(modcache::libtorch INTERFACE
    "${_modcache_root}/include" "${_modcache_root}/include/torch/csrc/api/include")
  # Nothing calls into libtorch.so, but it brings in the accelerators' libraries.
  target_link_libraries(modcache::libtorch INTERFACE
    -Wl,--push-state,--no-as-needed "${_modcache_root}/lib/libtorch.so" -Wl,--pop-state
    "${_modcache_root}/lib/libtorch_cpu.so" "${_modcache_root}/lib/libc10.so")
  file(STRINGS "${Torch_DIR}/TorchConfig.cmake" _modcache_needs_20 REGEX "cxx_std_20")
  if(_modcache_needs_20)
    target_compile_features(modcache::libtorch INTERFACE cxx_std_20)
  endif()
endif()
find_dependency(OpenSSL 3 COMPONENTS Crypto)
find_dependency(nlohmann_json 3.9)
find_dependency(Threads)

if(NOT TARGET modcache::native)
  get_filename_component(_modcache_native "${CMAKE_CURRENT_LIST_DIR}/../native" ABSOLUTE)
  if(NOT EXISTS "${_modcache_native}/libmodcache_native.so")
    message(FATAL_ERROR "torch-modcache was installed without its native library, which the C++ loader needs")
  endif()
  # It is linked by name and not by path, so that a program finds it wherever its own search path leads.
  add_library(modcache::native SHARED IMPORTED)
  set_target_properties(modcache::native PROPERTIES
    IMPORTED_LOCATION "${_modcache_native}/libmodcache_native.so" IMPORTED_NO_SONAME ON
    INTERFACE_INCLUDE_DIRECTORIES "${_modcache_native}/src")
endif()

if(NOT TARGET modcache)
  # The reader checks, decrypts and parses, and does not use libtorch. The runner computes.
  file(GLOB _modcache_reader "${CMAKE_CURRENT_LIST_DIR}/src/reader/*.cpp")
  file(GLOB _modcache_runner "${CMAKE_CURRENT_LIST_DIR}/src/runner/*.cpp")
  add_library(modcache_reader STATIC ${_modcache_reader})
  add_library(modcache STATIC ${_modcache_runner})
  add_library(modcache::modcache ALIAS modcache)
  target_link_libraries(modcache_reader PUBLIC OpenSSL::Crypto nlohmann_json::nlohmann_json Threads::Threads)
  target_link_libraries(modcache PUBLIC ${_modcache_torch} PRIVATE modcache_reader modcache::native ${CMAKE_DL_LIBS})

  foreach(_modcache_target modcache modcache_reader)
    target_compile_features(${_modcache_target} PUBLIC cxx_std_17)
    target_include_directories(${_modcache_target}
      PUBLIC "${CMAKE_CURRENT_LIST_DIR}/include" PRIVATE "${CMAKE_CURRENT_LIST_DIR}/src")
    target_compile_options(${_modcache_target} PRIVATE -Wall -Wextra)
    # One translation unit each, since libtorch's headers take most of the time.
    set_target_properties(${_modcache_target} PROPERTIES
      POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endforeach()
endif()

# Defines modcache::modcache, a static library that is built with your project, against your libtorch.
include(CMakeFindDependencyMacro)

# Unless you name another, take the libtorch that is installed beside this package.
find_dependency(Torch HINTS "${CMAKE_CURRENT_LIST_DIR}/../../torch/share/cmake/Torch")
find_dependency(OpenSSL 3 COMPONENTS Crypto)
find_dependency(nlohmann_json 3.9)
find_dependency(Threads)

if(NOT TARGET modcache)
  # The reader checks, decrypts and parses, and does not use libtorch. The runner computes.
  file(GLOB _modcache_reader "${CMAKE_CURRENT_LIST_DIR}/src/reader/*.cpp")
  file(GLOB _modcache_runner "${CMAKE_CURRENT_LIST_DIR}/src/runner/*.cpp")
  add_library(modcache_reader STATIC ${_modcache_reader})
  add_library(modcache STATIC ${_modcache_runner})
  add_library(modcache::modcache ALIAS modcache)
  target_link_libraries(modcache_reader PUBLIC OpenSSL::Crypto nlohmann_json::nlohmann_json Threads::Threads)
  target_link_libraries(modcache PUBLIC ${TORCH_LIBRARIES} PRIVATE modcache_reader)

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

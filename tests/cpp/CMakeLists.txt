cmake_minimum_required(VERSION 3.18)
project(modcache_tests LANGUAGES CXX)

find_package(modcache REQUIRED)
add_compile_options(-Wall -Wextra -Werror)
target_compile_options(modcache PRIVATE -Werror)
target_compile_options(modcache_reader PRIVATE -Werror)

add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE modcache::modcache nlohmann_json::nlohmann_json)

get_target_property(reader_sources modcache_reader SOURCES)
add_executable(sanitized_reader sanitized_reader.cpp ${reader_sources})
target_include_directories(sanitized_reader PRIVATE "${modcache_DIR}/include" "${modcache_DIR}/src")
target_link_libraries(sanitized_reader PRIVATE OpenSSL::Crypto nlohmann_json::nlohmann_json Threads::Threads)
target_compile_features(sanitized_reader PRIVATE cxx_std_17)
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
target_compile_options(sanitized_reader PRIVATE ${sanitizers} -O0 -UNDEBUG -D_GLIBCXX_ASSERTIONS)
target_link_options(sanitized_reader PRIVATE ${sanitizers})
set_target_properties(sanitized_reader PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# The native runtime as one translation unit, and the kernels for AVX2 as another. It is built only for its own test.
set(native "${modcache_DIR}/../native/src")
file(GLOB runtime_sources CONFIGURE_DEPENDS "${native}/*.cpp" "${native}/steps/*.cpp")
add_executable(sanitized_runtime EXCLUDE_FROM_ALL
  sanitized_runtime.cpp ${runtime_sources} "${native}/kernels/variant.cpp")
set_source_files_properties("${native}/kernels/variant.cpp" PROPERTIES
  COMPILE_OPTIONS "-DVARIANT=avx2;-mavx2;-mfma;-mf16c;-Wno-psabi")
target_include_directories(sanitized_runtime PRIVATE "${native}")
target_link_libraries(sanitized_runtime PRIVATE modcache::libtorch ${CMAKE_DL_LIBS})
target_compile_features(sanitized_runtime PRIVATE cxx_std_17)
target_compile_options(sanitized_runtime PRIVATE
  ${sanitizers} -O0 -g1 -fno-strict-aliasing -Wno-error -D_GLIBCXX_ASSERTIONS -DMODCACHE_SEPARATE_BLOCKS)
target_link_options(sanitized_runtime PRIVATE ${sanitizers})
set_target_properties(sanitized_runtime PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

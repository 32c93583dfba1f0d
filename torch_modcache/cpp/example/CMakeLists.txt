cmake_minimum_required(VERSION 3.18)
project(embed LANGUAGES CXX)

find_package(modcache REQUIRED)

add_executable(embed embed.cpp)
target_link_libraries(embed PRIVATE modcache::modcache)

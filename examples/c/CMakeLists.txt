# Builds by itself against an installed tensorshm:
#   cmake -S examples/c -B build -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build
cmake_minimum_required(VERSION 3.24)
project(tensorshm_c_example LANGUAGES C)

if(NOT TARGET tensorshm::tensorshm)
  find_package(tensorshm REQUIRED)
endif()

add_executable(feed feed.c)
target_link_libraries(feed PRIVATE tensorshm::tensorshm)

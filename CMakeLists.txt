cmake_minimum_required(VERSION 3.24...3.31)
project(tensorshm VERSION 0.2.0 DESCRIPTION "Shared memory for tensors" LANGUAGES CXX)

option(TENSORSHM_PYTHON "Build the Python package" OFF)
option(TENSORSHM_TESTS "Build the tests, the examples and the benchmarks" OFF)
option(TENSORSHM_FUZZ "Build the fuzzer, which needs clang" OFF)
option(TENSORSHM_ALL_BACK_ENDS "Fail if the CUDA or the HIP back end cannot be built" OFF)
option(TENSORSHM_WERROR "Treat warnings as errors" OFF)
set(TENSORSHM_LICENSES "" CACHE PATH "A folder of other libraries' licences, for a wheel to carry")
set(TENSORSHM_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as thread")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(TENSORSHM_SANITIZE)
  add_compile_options(-fsanitize=${TENSORSHM_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${TENSORSHM_SANITIZE})
endif()

# The build tree is laid out as the wheel is, so that the library finds the program in both, and
# Python can import the package from <build>/site.
set(TENSORSHM_STAGE ${PROJECT_BINARY_DIR}/site/tensorshm)

include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Hip.cmake)
if(TENSORSHM_ALL_BACK_ENDS AND NOT (TENSORSHM_CUDA AND TENSORSHM_HIP))
  message(FATAL_ERROR "A back end is missing (CUDA: ${TENSORSHM_CUDA}, HIP: ${TENSORSHM_HIP})")
endif()

add_library(tensorshm_warnings INTERFACE)
# g++ 12 sees overlaps and overflows in std::string that are not there.
target_compile_options(tensorshm_warnings INTERFACE -Wall -Wextra
  $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-stringop-overflow -Wno-array-bounds>
  $<$<BOOL:${TENSORSHM_WERROR}>:-Werror>)

add_subdirectory(src)
if(TENSORSHM_PYTHON)
  add_subdirectory(python)
endif()
if(TENSORSHM_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples/c)
  add_subdirectory(examples/cpp)
  add_subdirectory(benchmarks)
endif()
if(TENSORSHM_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
include(cmake/Install.cmake)

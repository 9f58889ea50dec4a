# Installed packages come first; a pinned download is the fallback.
include(FetchContent)

find_package(Threads REQUIRED)
if(TENSORSHM_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
    ${SKBUILD_SABI_COMPONENT})
else()
  if(NOT DEFINED Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
    set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python) # `make` puts headers there.
  endif()
  find_package(Python 3 QUIET COMPONENTS Interpreter)
endif()

# Some headers and compilers come in wheels, so the places that Python imports from are searched.
set(TENSORSHM_PYTHON_PATH "")
if(Python_Interpreter_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
    OUTPUT_VARIABLE TENSORSHM_PYTHON_PATH)
endif()

# Sets `result` to the include folder of a header-only library.
function(tensorshm_download name repository tag result)
  message(STATUS "${name} is not installed: downloading ${tag}")
  FetchContent_Declare(${name}
    URL https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz
    SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(${name})
  set(${result} ${${name}_SOURCE_DIR}/include PARENT_SCOPE)
endfunction()

# Makes tensorshm_<name>, a target for a header-only library.
function(tensorshm_header_library name)
  cmake_parse_arguments(ARG "" "PACKAGE;VERSION;TARGET;REPOSITORY;TAG" "" ${ARGN})
  add_library(tensorshm_${name} INTERFACE)
  find_package(${ARG_PACKAGE} ${ARG_VERSION} CONFIG QUIET)
  if(TARGET ${ARG_TARGET})
    target_link_libraries(tensorshm_${name} INTERFACE ${ARG_TARGET})
    return()
  endif()
  tensorshm_download(${name} ${ARG_REPOSITORY} ${ARG_TAG} include)
  target_include_directories(tensorshm_${name} SYSTEM INTERFACE ${include})
endfunction()

tensorshm_header_library(fmt PACKAGE fmt VERSION 9
  TARGET fmt::fmt-header-only REPOSITORY fmtlib/fmt TAG 11.1.4)
target_compile_definitions(tensorshm_fmt INTERFACE FMT_HEADER_ONLY=1)
tensorshm_header_library(json PACKAGE nlohmann_json VERSION 3.10
  TARGET nlohmann_json::nlohmann_json REPOSITORY nlohmann/json TAG v3.11.3)
tensorshm_header_library(cli11 PACKAGE CLI11 VERSION 2.1
  TARGET CLI11::CLI11 REPOSITORY CLIUtils/CLI11 TAG v2.4.2)

# Distributions ship a dlpack.h that is too old; apache-tvm-ffi and cuda.core carry a new one.
function(tensorshm_find_dlpack result)
  foreach(root IN LISTS TENSORSHM_PYTHON_PATH CMAKE_PREFIX_PATH CMAKE_SYSTEM_PREFIX_PATH)
    foreach(below tvm_ffi/include/dlpack cuda/core/cu13/_include cuda/core/_include include/dlpack)
      set(header ${root}/${below}/dlpack.h)
      if(EXISTS ${header})
        file(STRINGS ${header} is_recent REGEX kDLFloat4_e2m1fn)
        if(is_recent)
          set(${result} ${header} PARENT_SCOPE)
          return()
        endif()
      endif()
    endforeach()
  endforeach()
  tensorshm_download(dlpack dmlc/dlpack v1.1 include)
  set(${result} ${include}/dlpack/dlpack.h PARENT_SCOPE)
endfunction()

tensorshm_find_dlpack(found_dlpack)
set(TENSORSHM_DLPACK_HEADER ${PROJECT_BINARY_DIR}/dlpack/dlpack/dlpack.h)
configure_file(${found_dlpack} ${TENSORSHM_DLPACK_HEADER} COPYONLY)
add_library(tensorshm_dlpack INTERFACE)
target_include_directories(tensorshm_dlpack SYSTEM INTERFACE ${PROJECT_BINARY_DIR}/dlpack)

if(TENSORSHM_TESTS)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(GTest)
endif()

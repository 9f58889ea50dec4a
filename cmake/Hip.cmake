# The HIP back end needs ROCm's headers to build, and only its runtime to run.
find_path(TENSORSHM_HIP_INCLUDE hip/hip_runtime_api.h
  HINTS $ENV{ROCM_PATH} $ENV{HIP_PATH} /opt/rocm PATH_SUFFIXES include)

if(TENSORSHM_HIP_INCLUDE)
  set(TENSORSHM_HIP ON)
  message(STATUS "HIP back end: headers in ${TENSORSHM_HIP_INCLUDE}")
  add_library(tensorshm_hip_headers INTERFACE)
  target_include_directories(tensorshm_hip_headers SYSTEM INTERFACE ${TENSORSHM_HIP_INCLUDE})
  target_compile_definitions(tensorshm_hip_headers INTERFACE __HIP_PLATFORM_AMD__)
else()
  set(TENSORSHM_HIP OFF)
  message(STATUS "Building without the HIP back end: there are no ROCm headers")
endif()

# Lets `target` include "<name of source>_source.hpp", whose text needs no other file. Further
# arguments are the headers that it reads, each after those that it needs.
function(tensorshm_embed_source target source)
  set(text "")
  foreach(file ${ARGN} ${source})
    file(READ ${file} part)
    string(REGEX REPLACE "#(include|pragma once)[^\n]*" "" part "${part}")
    string(APPEND text "${part}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  endforeach()
  cmake_path(GET source STEM name)
  file(CONFIGURE OUTPUT ${name}_source.hpp @ONLY CONTENT
    "#pragma once\ninline constexpr const char* @name@_source = R\"source(@text@)source\";\n")
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

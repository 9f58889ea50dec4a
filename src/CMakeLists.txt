set(library_sources "")
foreach(folder core os protocol backend backend/host backend/gpu memory memory/pool client formats
    tiers ipc store channel group cache)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(APPEND library_sources ${sources})
endforeach()

add_library(tensorshm_internal INTERFACE)
target_include_directories(tensorshm_internal INTERFACE . ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(tensorshm_internal INTERFACE TENSORSHM_RELEASE="${PROJECT_VERSION}")
target_link_libraries(tensorshm_internal INTERFACE
  tensorshm_fmt tensorshm_json tensorshm_warnings Threads::Threads ${CMAKE_DL_LIBS})

add_library(tensorshm_objects OBJECT ${library_sources})
target_link_libraries(tensorshm_objects PUBLIC tensorshm_internal)
# A message's path is a hundred short calls, which these let the compiler inline or make directly.
target_compile_options(tensorshm_objects PRIVATE -fno-semantic-interposition -fno-plt)

set(kernel_headers core/rank_state.hpp backend/portable.hpp backend/strided.hpp backend/numbers.hpp
  backend/batch.hpp backend/scatter.hpp backend/signal.hpp backend/transfer.hpp)
set(delta_headers backend/portable.hpp backend/delta.hpp)

if(TENSORSHM_CUDA)
  add_executable(embed_ptx ${PROJECT_SOURCE_DIR}/cmake/embed_ptx.cpp)
  set_target_properties(embed_ptx PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "")
  target_link_libraries(embed_ptx PRIVATE ${CMAKE_DL_LIBS})
  tensorshm_embed_kernels(tensorshm_objects backend/kernels.cu ${kernel_headers})
  tensorshm_embed_kernels(tensorshm_objects backend/group_kernels.cu ${kernel_headers})
  tensorshm_embed_kernels(tensorshm_objects backend/delta_kernels.cu ${delta_headers})
  file(GLOB sources CONFIGURE_DEPENDS backend/cuda/*.cpp)
  list(FILTER sources EXCLUDE REGEX "absent.cpp$")
  target_sources(tensorshm_objects PRIVATE ${sources})
  target_link_libraries(tensorshm_objects PRIVATE tensorshm_cuda_headers)
else()
  target_sources(tensorshm_objects PRIVATE backend/cuda/absent.cpp)
endif()

if(TENSORSHM_HIP)
  tensorshm_embed_source(tensorshm_objects backend/kernels.cu ${kernel_headers})
  tensorshm_embed_source(tensorshm_objects backend/group_kernels.cu ${kernel_headers})
  tensorshm_embed_source(tensorshm_objects backend/delta_kernels.cu ${delta_headers})
  file(GLOB sources CONFIGURE_DEPENDS backend/hip/*.cpp)
  list(FILTER sources EXCLUDE REGEX "absent.cpp$")
  target_sources(tensorshm_objects PRIVATE ${sources})
  target_link_libraries(tensorshm_objects PRIVATE tensorshm_hip_headers)
else()
  target_sources(tensorshm_objects PRIVATE backend/hip/absent.cpp)
endif()

file(GLOB sources CONFIGURE_DEPENDS c/*.cpp)
add_library(tensorshm_c OBJECT ${sources})
target_link_libraries(tensorshm_c PUBLIC tensorshm_internal tensorshm_dlpack)

# One shared library, so that a process has one mapping table. It runs threads and fork handlers,
# so it is never unloaded. Its one file has the name that programs ask for, as wheels hold no links.
add_library(tensorshm SHARED)
add_library(tensorshm::tensorshm ALIAS tensorshm)
target_link_libraries(tensorshm PRIVATE tensorshm_objects tensorshm_c
  INTERFACE $<BUILD_INTERFACE:tensorshm_dlpack>)
set(symbol_versions ${CMAKE_CURRENT_SOURCE_DIR}/c/versions.map)
target_link_options(tensorshm PRIVATE LINKER:-z,nodelete LINKER:--version-script=${symbol_versions})
target_include_directories(tensorshm PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(tensorshm PUBLIC cxx_std_20)
set_target_properties(tensorshm PROPERTIES
  SOVERSION 0 LINK_DEPENDS ${symbol_versions} LIBRARY_OUTPUT_DIRECTORY ${TENSORSHM_STAGE}/lib)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS daemon/*.cpp)
add_library(tensorshm_daemon OBJECT ${sources})
target_link_libraries(tensorshm_daemon PUBLIC tensorshm_internal)

# The program has its own copy of the library, so it runs wherever it is copied to.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(tensorshm_program ${sources})
target_link_libraries(tensorshm_program PRIVATE tensorshm_objects tensorshm_daemon tensorshm_cli11)
# The commands only parse and print, and would take a minute to optimise fully.
target_compile_options(tensorshm_program PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(tensorshm_program PROPERTIES
  OUTPUT_NAME tensorshm RUNTIME_OUTPUT_DIRECTORY ${TENSORSHM_STAGE}/bin)

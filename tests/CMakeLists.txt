if(NOT TENSORSHM_CUDA)
  message(FATAL_ERROR "The tests need the CUDA headers; `make test` installs them")
endif()

# Named as the real driver is. Tests choose it by putting its folder on LD_LIBRARY_PATH.
file(GLOB sources CONFIGURE_DEPENDS standin_driver/*.cpp)
add_library(standin_driver SHARED ${sources})
target_link_libraries(standin_driver PRIVATE tensorshm_internal tensorshm_cuda_headers)
set_target_properties(standin_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin)

# Linked against the stand-in for its name alone: it runs on whichever libcuda.so.1 is found.
add_executable(plain_exporter programs/plain_exporter.cpp)
target_link_libraries(plain_exporter PRIVATE standin_driver tensorshm_cuda_headers)
set_target_properties(plain_exporter PROPERTIES SKIP_BUILD_RPATH ON)
if(TENSORSHM_HIP AND NOT TENSORSHM_SANITIZE)
  # The same goes for this, which has the name of AMD's runtime.
  file(GLOB sources CONFIGURE_DEPENDS hip_shim/*.cpp)
  add_library(hip_shim SHARED ${sources})
  target_link_libraries(hip_shim PRIVATE
    standin_driver tensorshm_cuda_headers tensorshm_hip_headers tensorshm_warnings)
  target_include_directories(hip_shim SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/src)
  add_dependencies(hip_shim tensorshm_kernels tensorshm_group_kernels tensorshm_delta_kernels)
  set_target_properties(hip_shim PROPERTIES
    OUTPUT_NAME amdhip64 SOVERSION 7 CXX_VISIBILITY_PRESET default SKIP_BUILD_RPATH ON
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/hip-shim)
endif()
if(NOT TENSORSHM_SANITIZE)
  add_executable(later_client programs/later_client.cpp)
  target_link_libraries(later_client PRIVATE tensorshm_objects)
  target_compile_options(later_client PRIVATE -O0)
  add_library(faults SHARED soak/faults.cpp)
  target_link_libraries(faults PRIVATE tensorshm_warnings ${CMAKE_DL_LIBS})
  target_compile_options(faults PRIVATE -U_FORTIFY_SOURCE) # It defines open() and pread().
  set_target_properties(faults PROPERTIES CXX_VISIBILITY_PRESET default)
endif()
add_library(uses_plain_exporter INTERFACE)
add_dependencies(uses_plain_exporter plain_exporter)
target_include_directories(uses_plain_exporter INTERFACE .)
target_compile_definitions(uses_plain_exporter INTERFACE
  PLAIN_EXPORTER="$<TARGET_FILE:plain_exporter>")

# Beside the program, where the library looks for it.
file(GLOB sources CONFIGURE_DEPENDS cpp/*.cpp fuzz/samples.cpp fuzz/*_targets.cpp)
if(TENSORSHM_SANITIZE STREQUAL "thread")  # These test no concurrency.
  list(FILTER sources EXCLUDE REGEX "(fuzz_test|golden|golden_test|saved_state_test|samples|_targets)\\.cpp$")
endif()
add_executable(cpp_tests ${sources})
target_link_libraries(cpp_tests PRIVATE
  tensorshm_objects tensorshm_daemon tensorshm_c tensorshm_cuda_headers uses_plain_exporter
  GTest::gtest_main)
# The tests themselves take far longer to optimise than to run.
target_compile_options(cpp_tests PRIVATE $<$<CONFIG:Release>:-O0>)
target_sources(cpp_tests PRIVATE ${PROJECT_SOURCE_DIR}/integrations/paddle/named_tensors.cpp)
target_include_directories(cpp_tests PRIVATE ${PROJECT_SOURCE_DIR}/integrations/paddle)
set_target_properties(cpp_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${TENSORSHM_STAGE}/bin)
target_compile_definitions(cpp_tests PRIVATE GOLDEN_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/golden")
add_dependencies(cpp_tests tensorshm_program standin_driver)

add_test(NAME cpp_tests COMMAND cpp_tests)
# Older sanitizers guess at the size of a loaded library's thread-local block, and crash when one
# lies 16 bytes into a page: https://github.com/google/sanitizers/issues/1322
set(environment LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin
  ASAN_OPTIONS=intercept_tls_get_addr=0 TSAN_OPTIONS=intercept_tls_get_addr=0)
set_tests_properties(cpp_tests PROPERTIES TIMEOUT 600 ENVIRONMENT "${environment}")

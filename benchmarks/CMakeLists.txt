foreach(name latency match)
  add_executable(bench_${name} ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE tensorshm tensorshm_warnings)
endforeach()

# These are linked against the stand-in driver for its name alone, so that they find the real one.
foreach(name calls frames)
  add_executable(bench_${name} ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE
    tensorshm tensorshm_warnings standin_driver tensorshm_cuda_headers Threads::Threads
    ${CMAKE_DL_LIBS})
  set_target_properties(bench_${name} PROPERTIES SKIP_BUILD_RPATH ON)
  target_link_options(bench_${name} PRIVATE LINKER:-rpath,${TENSORSHM_STAGE}/lib)
endforeach()
target_link_libraries(bench_calls PRIVATE uses_plain_exporter)
tensorshm_embed_kernels(bench_frames frame_kernels.cu)

execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE tensorshm tensorshm_internal tensorshm_dlpack)
# On the stable ABI, reading any Python object is a call into the interpreter.
target_compile_options(_core PRIVATE -fno-plt)
set_target_properties(_core PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${TENSORSHM_STAGE} INSTALL_RPATH $ORIGIN/lib)
# nanobind's own sources are not written to share a translation unit.
foreach(target nanobind-static nanobind-static-abi3)
  if(TARGET ${target})
    set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  endif()
endforeach()

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION tensorshm)
else()
  file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tensorshm tensorshm/*)
  list(REMOVE_ITEM modules __pycache__)
  file(MAKE_DIRECTORY ${TENSORSHM_STAGE})
  foreach(module IN LISTS modules)
    file(REMOVE ${TENSORSHM_STAGE}/${module})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/tensorshm/${module} ${TENSORSHM_STAGE}/${module}
      SYMBOLIC)
  endforeach()
  # What `python -m tensorshm` points to.
  file(MAKE_DIRECTORY ${TENSORSHM_STAGE}/include)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include/tensorshm ${TENSORSHM_STAGE}/include/tensorshm
    SYMBOLIC)
  configure_file(${TENSORSHM_DLPACK_HEADER} ${TENSORSHM_STAGE}/include/dlpack/dlpack.h COPYONLY)
  export(TARGETS tensorshm tensorshm_dlpack NAMESPACE tensorshm::
    FILE ${TENSORSHM_STAGE}/lib/cmake/tensorshm/tensorshmConfig.cmake)
  # So that vLLM finds a build that is not installed. Under another name, which pip leaves alone.
  set(info ${TENSORSHM_STAGE}/../tensorshm_build-0.dist-info)
  file(WRITE ${info}/METADATA "Metadata-Version: 2.1\nName: tensorshm-build\nVersion: 0\n")
  file(WRITE ${info}/entry_points.txt
    "[vllm.general_plugins]\ntensorshm = tensorshm.vllm:register\n")
endif()

include(CMakePackageConfigHelpers)

# A wheel holds the whole installation inside the package, so C and C++ programs can link against it too.
set(prefix .)
if(SKBUILD)
  set(prefix tensorshm)
  install(TARGETS tensorshm_program RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
  # A wheel holds no links, so -ltensorshm finds a linker script.
  file(WRITE ${PROJECT_BINARY_DIR}/libtensorshm.so "/* GNU ld script */\nINPUT(libtensorshm.so.0)\n")
  install(FILES ${PROJECT_BINARY_DIR}/libtensorshm.so DESTINATION ${prefix}/lib)
  if(TENSORSHM_LICENSES)
    install(DIRECTORY ${TENSORSHM_LICENSES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses/libraries)
  endif()
else()
  install(TARGETS tensorshm LIBRARY DESTINATION lib NAMELINK_ONLY)
endif()

install(TARGETS tensorshm EXPORT tensorshm
  LIBRARY DESTINATION ${prefix}/lib NAMELINK_SKIP
  INCLUDES DESTINATION ${prefix}/include)
install(TARGETS tensorshm_program RUNTIME DESTINATION ${prefix}/bin)
install(DIRECTORY include/ DESTINATION ${prefix}/include)
install(FILES ${TENSORSHM_DLPACK_HEADER} DESTINATION ${prefix}/include/tensorshm/dlpack)

configure_file(cmake/tensorshm.pc.in tensorshm.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensorshm.pc DESTINATION ${prefix}/lib/pkgconfig)

cmake_path(SET package_folder NORMALIZE ${prefix}/lib/cmake/tensorshm)
install(EXPORT tensorshm NAMESPACE tensorshm:: FILE tensorshmConfig.cmake
  DESTINATION ${package_folder})
write_basic_package_version_file(tensorshmConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorshmConfigVersion.cmake DESTINATION ${package_folder})

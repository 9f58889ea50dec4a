# The parsers and what they use, built by clang for libFuzzer. `make fuzz` runs it.
set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB sources CONFIGURE_DEPENDS *.cpp ${src}/core/*.cpp ${src}/formats/*.cpp)
add_executable(fuzzer ${sources} ${src}/os/fd.cpp ${src}/os/fork.cpp ${src}/os/system_error.cpp)
target_include_directories(fuzzer PRIVATE ..)
target_compile_definitions(fuzzer PRIVATE _GLIBCXX_ASSERTIONS)
target_compile_options(fuzzer PRIVATE -fsanitize=fuzzer)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
target_link_libraries(fuzzer PRIVATE tensorshm_internal)

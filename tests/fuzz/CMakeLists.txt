add_executable(anyfp4_fuzz readers.cpp)
target_link_libraries(anyfp4_fuzz PRIVATE anyfp4_core)
target_link_options(anyfp4_fuzz PRIVATE -fsanitize=fuzzer)

# A project of its own, which builds against an installed anyfp4.
cmake_minimum_required(VERSION 3.25)
project(embed LANGUAGES C)

find_package(anyfp4 0.1 REQUIRED)
add_executable(embed embed.c)
target_link_libraries(embed PRIVATE anyfp4::anyfp4 m)

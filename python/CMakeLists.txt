find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS eager.cpp native.cpp tensors.cpp)
target_link_libraries(_native PRIVATE anyfp4)

# The build tree holds an importable package: put its "python" folder on PYTHONPATH.
set(package ${CMAKE_CURRENT_BINARY_DIR}/anyfp4)
set_target_properties(_native PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${package} BUILD_RPATH_USE_ORIGIN ON INSTALL_RPATH "$ORIGIN")
file(GLOB_RECURSE sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.py *.pyi)
foreach(source IN LISTS sources)
  configure_file(${source} ${source} COPYONLY)
endforeach()

file(CREATE_LINK ../../anyfp4 ${package}/anyfp4 SYMBOLIC)
if(TARGET anyfp4_tensorrt)
  file(CREATE_LINK ../../libanyfp4_tensorrt.so ${package}/libanyfp4_tensorrt.so SYMBOLIC)
endif()

if(SKBUILD)
  install(TARGETS _native anyfp4 LIBRARY DESTINATION anyfp4)
  install(TARGETS anyfp4_cli RUNTIME DESTINATION anyfp4)
endif()

# `cmake --install`, after which find_package(anyfp4) gives the target anyfp4::anyfp4.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/anyfp4)
install(TARGETS anyfp4 EXPORT anyfp4 INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS anyfp4_cli)
install(DIRECTORY include/anyfp4 TYPE INCLUDE)
install(EXPORT anyfp4 NAMESPACE anyfp4:: FILE anyfp4Config.cmake DESTINATION ${package_folder})

# A program written against one release works with every later one.
write_basic_package_version_file(anyfp4ConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/anyfp4ConfigVersion.cmake DESTINATION ${package_folder})

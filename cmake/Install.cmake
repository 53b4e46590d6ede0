# Installs the library and its public headers as a package for find_package(halfbyte).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/halfbyte")
install(TARGETS halfbyte EXPORT halfbyte-targets)
install(DIRECTORY include/halfbyte DESTINATION include)
install(EXPORT halfbyte-targets NAMESPACE halfbyte:: DESTINATION "${package_folder}")
configure_file(cmake/halfbyte-config.cmake.in package/halfbyte-config.cmake @ONLY)
write_basic_package_version_file(package/halfbyte-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${package_folder}")

# Part of halfbyte's own build, and also a project by itself that uses the installed library.
cmake_minimum_required(VERSION 3.25)
project(halfbyte_examples LANGUAGES CXX)
if(PROJECT_IS_TOP_LEVEL)
  find_package(halfbyte REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  get_filename_component(name "${source}" NAME_WE)
  add_executable(${name} "${source}")
  target_link_libraries(${name} PRIVATE halfbyte::halfbyte)
endforeach()

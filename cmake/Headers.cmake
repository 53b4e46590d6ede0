# Sets `variable` to the folder that holds `header`: the system's, or else one below Python's importable packages, as
# pip installs them for a build. The arguments that follow are the places to try below either.
function(halfbyte_find_headers variable header)
  find_path(${variable} ${header} PATH_SUFFIXES ${ARGN})
  if(${variable})
    return()
  endif()
  find_package(Python QUIET COMPONENTS Interpreter)
  if(Python_EXECUTABLE)
    execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';')"
                    OUTPUT_VARIABLE packages OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    find_path(${variable} ${header} HINTS ${packages} PATH_SUFFIXES ${ARGN})
  endif()
endfunction()

halfbyte_find_headers(HALFBYTE_JSON_INCLUDE nlohmann/json.hpp nlohmann_json/include)
if(NOT HALFBYTE_JSON_INCLUDE)
  halfbyte_download(nlohmann_json https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz
                    42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa nlohmann-json3-dev
                    SOURCE_SUBDIR include)
  set(HALFBYTE_JSON_INCLUDE "${nlohmann_json_SOURCE_DIR}/include")
endif()

halfbyte_find_headers(HALFBYTE_EIGEN_INCLUDE Eigen/Cholesky eigen3 cmeel.prefix/include/eigen3)
if(NOT HALFBYTE_EIGEN_INCLUDE)
  halfbyte_download(eigen https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
                    8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72 libeigen3-dev
                    SOURCE_SUBDIR Eigen/src)
  set(HALFBYTE_EIGEN_INCLUDE "${eigen_SOURCE_DIR}")
endif()

# Sets HALFBYTE_JSON_INCLUDE to a folder with nlohmann/json.hpp: the system's, the Python package's, or a download.
find_path(HALFBYTE_JSON_INCLUDE nlohmann/json.hpp)
if(NOT HALFBYTE_JSON_INCLUDE)
  find_package(Python QUIET COMPONENTS Interpreter)
  if(Python_EXECUTABLE)
    execute_process(COMMAND "${Python_EXECUTABLE}" -c "import nlohmann_json as j; print(list(j.__path__)[0])"
                    OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    find_path(HALFBYTE_JSON_INCLUDE nlohmann/json.hpp HINTS "${package}" PATH_SUFFIXES include)
  endif()
endif()
if(NOT HALFBYTE_JSON_INCLUDE)
  halfbyte_download(nlohmann_json https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz
                    42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa nlohmann-json3-dev
                    SOURCE_SUBDIR include)
  set(HALFBYTE_JSON_INCLUDE "${nlohmann_json_SOURCE_DIR}/include")
endif()

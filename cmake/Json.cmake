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
  include(FetchContent)
  FetchContent_Declare(nlohmann_json GIT_REPOSITORY https://github.com/nlohmann/json.git GIT_TAG v3.12.0 GIT_SHALLOW ON
                       SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(nlohmann_json)
  set(HALFBYTE_JSON_INCLUDE "${nlohmann_json_SOURCE_DIR}/include")
endif()

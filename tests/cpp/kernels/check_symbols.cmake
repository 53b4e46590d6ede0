# Fails if an object built for an instruction set exports anything outside that set's namespace. The linker could pick
# such a copy of an inline function for all callers, and the program would crash on processors without the set.
execute_process(COMMAND "${NM}" --demangle --defined-only --extern-only ${OBJECTS} OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
if(NOT listing MATCHES "cpu::${SET}::kRoutines")
  message(FATAL_ERROR "these are not the objects of ${SET}: ${OBJECTS}")
endif()
string(REGEX REPLACE "[^\n]*cpu::${SET}::[^\n]*" "" listing "${listing}")
string(REGEX MATCHALL "[0-9a-f]+ [TW] [^\n]+" shared "${listing}")
list(FILTER shared EXCLUDE REGEX "__clang_call_terminate")
if(shared)
  message(FATAL_ERROR "functions compiled for ${SET} are visible to other code: ${shared}")
endif()

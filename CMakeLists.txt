cmake_minimum_required(VERSION 3.18)
project(abele_kernels LANGUAGES CXX)

option(ABELE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(ABELE_EMULATE_AVX512 "Run the AVX-512 source through SIMDe on an AVX2 machine, for tests" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${JAXLIB_DIR}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "XLA's FFI headers were not found: install jaxlib for ${Python_EXECUTABLE}.")
endif()
find_package(Threads REQUIRED)

add_library(abele_kernels MODULE
  csrc/isa.cc
  csrc/parallel.cc
  csrc/int4_matmul/handler.cc
  csrc/int4_matmul/multiply.cc
  csrc/int4_matmul/portable.cc)
target_include_directories(abele_kernels PRIVATE csrc)
target_include_directories(abele_kernels SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_compile_options(abele_kernels PRIVATE -Wall -Wextra)
target_link_libraries(abele_kernels PRIVATE Threads::Threads)
set_target_properties(abele_kernels PROPERTIES
  CXX_STANDARD 17
  CXX_STANDARD_REQUIRED ON
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  PREFIX lib
  SUFFIX .so)

# Only these files get instruction-set flags; csrc/isa.cc decides at run time which may be called.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(AVX2_SOURCES csrc/int4_matmul/avx2.cc)
  set(AVX512_SOURCES csrc/int4_matmul/avx512.cc)
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  # GCC 12 warns about its own AVX-512 headers.
  set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  if(ABELE_EMULATE_AVX512)
    set(AVX512_FLAGS ${AVX2_FLAGS} -Wno-psabi)
    target_compile_definitions(abele_kernels PRIVATE ABELE_EMULATE_AVX512)
  endif()
  target_sources(abele_kernels PRIVATE ${AVX2_SOURCES} ${AVX512_SOURCES})
  target_compile_definitions(abele_kernels PRIVATE ABELE_X86)
  set_source_files_properties(${AVX2_SOURCES} PROPERTIES COMPILE_OPTIONS "${AVX2_FLAGS}")
  set_source_files_properties(${AVX512_SOURCES} PROPERTIES COMPILE_OPTIONS "${AVX512_FLAGS}")
endif()

if(ABELE_SANITIZE)
  target_compile_options(abele_kernels PRIVATE -g -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(abele_kernels PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS abele_kernels LIBRARY DESTINATION abele_kernels)

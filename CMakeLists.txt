cmake_minimum_required(VERSION 3.18)
project(abele_kernels LANGUAGES CXX)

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

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
add_compile_options(-Wall -Wextra)

add_library(abele_kernels MODULE
  csrc/isa.cc
  csrc/parallel.cc
  csrc/ffi/batch.cc
  csrc/norm/handler.cc
  csrc/sampling/handler.cc
  csrc/attention/attend.cc
  csrc/attention/gradient_handler.cc
  csrc/attention/handler.cc
  csrc/attention/store.cc
  csrc/conv/handler.cc
  csrc/conv/sweep.cc
  csrc/conv/tiling.cc
  csrc/conv/weight_gradient.cc
  csrc/conv/winograd.cc
  csrc/dense/handler.cc
  csrc/dense/multiply.cc
  csrc/dense/routed.cc
  csrc/quantize/entry.cc
  csrc/matmul/handler.cc
  csrc/matmul/routing.cc
  csrc/matmul/packed/format.cc
  csrc/matmul/packed/handler.cc
  csrc/matmul/packed/multiply.cc
  csrc/matmul/packed/pass.cc
  csrc/matmul/float32/multiply.cc
  csrc/matmul/rounded/multiply.cc)
target_include_directories(abele_kernels SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(abele_kernels PRIVATE Threads::Threads)
set_target_properties(abele_kernels PROPERTIES PREFIX lib SUFFIX .so)

# Only these files get instruction-set flags; csrc/isa.cc decides at run time which may be called.
function(add_instruction_set name)
  add_library(float_routines_${name} OBJECT
    csrc/conv/routines.cc
    csrc/dense/routines.cc
    csrc/matmul/float32/routines.cc)
  add_library(routines_${name} OBJECT
    csrc/attention/routines.cc
    csrc/sampling/routines.cc
    csrc/quantize/routines.cc
    csrc/matmul/packed/routines.cc
    csrc/matmul/rounded/routines.cc)
  foreach(target float_routines_${name} routines_${name})
    target_compile_definitions(${target} PRIVATE ABELE_TARGET=${name} ABELE_TARGET_${name})
    target_compile_options(${target} PRIVATE ${ARGN})
    target_link_libraries(abele_kernels PRIVATE ${target})
  endforeach()
endfunction()

add_instruction_set(Portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(abele_kernels PRIVATE ABELE_X86)
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  add_instruction_set(Avx2 ${AVX2_FLAGS})
  if(ABELE_EMULATE_AVX512)
    target_compile_definitions(abele_kernels PRIVATE ABELE_EMULATE_AVX512)
    add_instruction_set(Avx512 ${AVX2_FLAGS} -DABELE_EMULATE_AVX512 -Wno-psabi)
  else()
    # GCC 12 warns about its own AVX-512 headers.
    add_instruction_set(Avx512 ${AVX2_FLAGS} -mavx512f -mavx512bw
                        "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>"
                        "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>")
    target_compile_options(routines_Avx512 PRIVATE -mavx512vnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  target_compile_definitions(abele_kernels PRIVATE ABELE_ARM)
  add_instruction_set(Neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS abele_kernels LIBRARY DESTINATION abele_kernels)

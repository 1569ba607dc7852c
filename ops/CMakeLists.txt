cmake_minimum_required(VERSION 3.24)
project(onnxshift LANGUAGES CXX)

if(MSVC OR (WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"))
  # The first has no vector extensions, and the second misaligns AVX registers on the stack.
  message(FATAL_ERROR "MSVC and MinGW's GCC cannot build the kernels. Use the toolchain file ops/zig.cmake.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-ffp-contract=fast>")

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(default_isas baseline avx2 avx512)
else()
  set(default_isas baseline)
endif()
set(ONNXSHIFT_ISAS "${default_isas}" CACHE STRING
    "Kernel variants to compile. 'wide' is the 16-lane code on any processor, for tests.")

# Attributes and validation, for every target.
add_library(onnxshift_problems OBJECT
  core/attributes.cc
  core/op.cc
  core/scratch.cc
  core/weight_cache.cc
  blur_pool/problem.cc
  conv/problem.cc
  deform_attention/problem.cc
  deform_conv/problem.cc
  quantized/problem.cc
  resample/problem.cc
  roi_pool/problem.cc
)

# These round after every step, so that all processors give the same integers.
set(quantized_sources quantized/blur.cc quantized/conv.cc quantized/plan.cc quantized/sampler.cc)
set_source_files_properties(${quantized_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

# Compiled once for each instruction set: see core/target.h.
set(kernel_sources
  op_table.cc
  simd/gemm.cc
  simd/reorder.cc
  simd/tile.cc
  blur_pool/bands.cc
  blur_pool/blocks.cc
  blur_pool/cpu.cc
  blur_pool/strip_plan.cc
  blur_pool/strips.cc
  conv/cpu.cc
  conv/direct.cc
  conv/winograd.cc
  deform_attention/cpu.cc
  deform_conv/cpu.cc
  deform_conv/image.cc
  deform_conv/plan.cc
  deform_conv/planes.cc
  deform_conv/sampler.cc
  ${quantized_sources}
  resample/alias_free.cc
  resample/strips.cc
  resample/upsample.cc
  roi_pool/cpu.cc
)

# Every CPU kernel, with no knowledge of ONNX Runtime. Test drivers link this too.
add_library(onnxshift_cpu STATIC simd/isa.cc $<TARGET_OBJECTS:onnxshift_problems>)
foreach(isa IN LISTS ONNXSHIFT_ISAS)
  string(TOUPPER ${isa} upper)
  add_library(onnxshift_${isa} OBJECT ${kernel_sources})
  target_compile_definitions(onnxshift_${isa} PRIVATE ONNXSHIFT_TARGET=${isa} ONNXSHIFT_${upper})
  target_sources(onnxshift_cpu PRIVATE $<TARGET_OBJECTS:onnxshift_${isa}>)
  target_compile_definitions(onnxshift_cpu PRIVATE ONNXSHIFT_HAS_${upper})
endforeach()

add_library(onnxshift MODULE ort/build_info.cc ort/node.cc ort/register.cc ort/shape_function.cc ort/stay_loaded.cc)
target_link_libraries(onnxshift PRIVATE onnxshift_cpu ${CMAKE_DL_LIBS})
if(WIN32)
  set_target_properties(onnxshift PROPERTIES PREFIX "")
elseif(APPLE)
  set_target_properties(onnxshift PROPERTIES SUFFIX .dylib)
  set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)  # Zig links no bundles
else()
  target_link_options(onnxshift PRIVATE -Wl,--no-undefined
                      -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/ort/exports.map)
endif()
include(cuda.cmake)
install(TARGETS onnxshift LIBRARY DESTINATION lib)

# The shipped CUDA sources, compiled as C++ against the emulation. tests/test_cuda_emulated.py builds this.
cmake_minimum_required(VERSION 3.24)
project(onnxshift_emulation LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(ops ${CMAKE_CURRENT_SOURCE_DIR}/../../../ops)
# The CPU kernels only answer the self-check here, and would take minutes to instrument.
set(ONNXSHIFT_ISAS baseline CACHE STRING "" FORCE)
add_subdirectory(.. native EXCLUDE_FROM_ALL)
target_compile_options(onnxshift_baseline PRIVATE -fno-sanitize=all)
get_directory_property(gpu_sources DIRECTORY ${ops} DEFINITION gpu_sources)
set_source_files_properties(${gpu_sources} PROPERTIES LANGUAGE CXX)
# Kernels read shared memory as several types.
add_compile_options(-Wall -Wextra -Wno-unknown-pragmas -fno-strict-aliasing -fno-semantic-interposition)
# Clang would obey `#pragma unroll`, and take minutes to instrument the result.
add_compile_options("$<$<CXX_COMPILER_ID:Clang>:-mllvm;-pragma-unroll-threshold=0;-Wno-pass-failed>")
add_compile_definitions(ONNXSHIFT_EMULATED ONNXSHIFT_ARCHITECTURES="emulated")
include_directories(emulation)

add_library(emulated STATIC emulation/cuda_runtime.cc emulation/machine.cc ${gpu_sources}
            $<TARGET_OBJECTS:onnxshift_problems>)
target_link_libraries(emulated PUBLIC harness)
add_library(device_target OBJECT device_target.cc)
target_link_libraries(device_target PUBLIC emulated)

add_executable(emulated_driver)
target_link_libraries(emulated_driver PRIVATE driver_main device_target)

add_executable(emulated_fuzzer device_target.cc)
target_compile_definitions(emulated_fuzzer PRIVATE ONNXSHIFT_FUZZED)
target_link_libraries(emulated_fuzzer PRIVATE fuzzer_main emulated)

# What benchmarks/gpu times.
add_library(emulated_layers MODULE layers.cc)
target_link_libraries(emulated_layers PRIVATE device_target)

# Its own copies of some kernels take the place of the library's. They include what the test has changed.
add_executable(mutant_driver ${ops}/blur_pool/gpu.cu ${ops}/deform_conv/gpu.cu)
target_include_directories(mutant_driver BEFORE PRIVATE ${CMAKE_BINARY_DIR}/mutants)
target_link_libraries(mutant_driver PRIVATE driver_main device_target)

get_target_property(binding onnxshift SOURCES)
list(TRANSFORM binding PREPEND ${ops}/)
add_library(emulated_session MODULE disguised_provider.cc ${binding} ${ops}/ort/gpu_node.cc)
target_compile_definitions(emulated_session PRIVATE ONNXSHIFT_HAS_CUDA)
set_source_files_properties(${ops}/ort/register.cc PROPERTIES
  COMPILE_DEFINITIONS RegisterCustomOps=RegisterShippedOps)
target_link_libraries(emulated_session PRIVATE device_target onnxshift_cpu ${CMAKE_DL_LIBS})

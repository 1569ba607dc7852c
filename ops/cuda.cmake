# The CUDA kernels and their binding. CMakeLists.txt includes this after it defines the library.
set(ONNXSHIFT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for where nvcc works.")

# The tests compile these too, against an emulation of CUDA.
set(gpu_sources op_table.cc gpu/device.cu gpu/self_check.cc blur_pool/gpu.cu deform_conv/gpu.cu roi_pool/gpu.cu
    deform_attention/gpu.cu quantized/gpu.cu resample/gpu.cu)
list(TRANSFORM gpu_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)

if(NOT ONNXSHIFT_CUDA)
  return()
endif()

macro(without_cuda reason)
  if(NOT ONNXSHIFT_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "ONNXSHIFT_CUDA is ${ONNXSHIFT_CUDA}, but ${reason}")
  endif()
  message(STATUS "Building without the CUDA kernels: ${reason}")
  return()
endmacro()

if(ONNXSHIFT_ZIG)
  without_cuda("nvcc does not work with Zig. They need Linux and GCC.")
endif()

# Both halves of the library must come from one compiler.
if(NOT DEFINED ENV{CUDAHOSTCXX})
  set(ENV{CUDAHOSTCXX} ${CMAKE_CXX_COMPILER})
endif()
# Code for sm_80 also runs on sm_86 and sm_89. Newer cards compile the PTX of the last entry.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # so that the next configuration looks again
  without_cuda("no nvcc was found that works with $ENV{CUDAHOSTCXX}. CUDACXX and CUDAHOSTCXX name the two.")
endif()

# An nvcc can pass that check, and still be too old for these sources or for the compiler's headers.
execute_process(
  COMMAND ${CMAKE_CUDA_COMPILER} -ccbin $ENV{CUDAHOSTCXX} -std=c++17 -arch=sm_90 -I${CMAKE_CURRENT_LIST_DIR}
          -c ${CMAKE_CURRENT_LIST_DIR}/roi_pool/gpu.cu -o ${CMAKE_CURRENT_BINARY_DIR}/probe.o
  RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(failed)
  without_cuda("${CMAKE_CUDA_COMPILER} cannot compile them:\n${log}")
endif()

enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_library(onnxshift_gpu STATIC ${gpu_sources} $<TARGET_OBJECTS:onnxshift_problems>)
# It rounds after every step, as the CPU does.
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/quantized/gpu.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
# nvcc would split a definition at its commas.
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
target_compile_definitions(onnxshift_gpu PRIVATE ONNXSHIFT_ARCHITECTURES="${architectures}")
target_compile_definitions(onnxshift_gpu INTERFACE ONNXSHIFT_HAS_CUDA)

# The static runtime looks for a driver only when a kernel is first used.
set_target_properties(onnxshift onnxshift_gpu PROPERTIES CUDA_RUNTIME_LIBRARY Static)
target_sources(onnxshift PRIVATE ort/gpu_node.cc)
target_link_libraries(onnxshift PRIVATE onnxshift_gpu)

# Programs that run the kernels with no ONNX Runtime. The tests build them: see build.py.
cmake_minimum_required(VERSION 3.24)
project(onnxshift_native_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(Threads REQUIRED)
add_subdirectory(../../ops ops EXCLUDE_FROM_ALL)
add_compile_options(-Wall -Wextra)

# A program links one of the main parts below with a definition of host.h.
add_library(harness STATIC guarded_host.cc job.cc run.cc)
target_include_directories(harness PUBLIC . ../../ops)
target_link_libraries(harness PUBLIC Threads::Threads)
add_library(driver_main OBJECT driver.cc)
target_link_libraries(driver_main PUBLIC harness)

add_library(cpu_target OBJECT cpu_target.cc)
target_link_libraries(cpu_target PUBLIC harness onnxshift_cpu)

add_executable(driver)
target_link_libraries(driver PRIVATE driver_main cpu_target)

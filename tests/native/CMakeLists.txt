# Programs that run the kernels with no ONNX Runtime. The tests build them: see build.py.
cmake_minimum_required(VERSION 3.24)
project(onnxshift_native_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(Threads REQUIRED)
add_subdirectory(../../ops ops EXCLUDE_FROM_ALL)
add_compile_options(-Wall -Wextra)

# A program links one of the main parts below with a definition of host.h.
add_library(harness STATIC draw.cc guarded_host.cc job.cc oracle.cc run.cc)
# Only the kernels are under test. These loops would take most of a fuzzer's time if they were instrumented.
set_source_files_properties(oracle.cc run.cc PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=off;-fno-sanitize=all")
set_source_files_properties(draw.cc PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
target_include_directories(harness PUBLIC . ../../ops)
target_link_libraries(harness PUBLIC Threads::Threads)
add_library(driver_main OBJECT driver.cc)
target_link_libraries(driver_main PUBLIC harness)
add_library(fuzzer_main OBJECT fuzzer.cc)
target_link_libraries(fuzzer_main PUBLIC harness)
target_link_options(fuzzer_main INTERFACE -fsanitize=fuzzer)

add_library(cpu_target OBJECT cpu_target.cc)
target_link_libraries(cpu_target PUBLIC harness onnxshift_cpu)

add_executable(driver)
target_link_libraries(driver PRIVATE driver_main cpu_target)
add_executable(fuzzer)
target_link_libraries(fuzzer PRIVATE fuzzer_main cpu_target)
add_executable(threads threads.cc)
target_link_libraries(threads PRIVATE cpu_target)

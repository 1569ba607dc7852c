# CMAKE_PREFIX_PATH names the folder that holds ONNX Runtime's include/ and lib/.
cmake_minimum_required(VERSION 3.24)
project(run_model LANGUAGES CXX)

find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(run_model run_model.cc)
target_compile_features(run_model PRIVATE cxx_std_17)
target_include_directories(run_model PRIVATE ${ORT_INCLUDE})
target_link_libraries(run_model PRIVATE ${ORT_LIBRARY})

# Warns of a kernel that keeps an array in local memory. CUDA's own sine does so for huge angles, and only the
# resampling kernels call it.
file(GLOB kernels ${CMAKE_SOURCE_DIR}/*/*.cu)
list(FILTER kernels EXCLUDE REGEX "/resample/gpu.cu$")
set_source_files_properties(${kernels} PROPERTIES COMPILE_FLAGS -Xptxas=--warn-on-local-memory-usage)

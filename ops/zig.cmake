# A toolchain file that builds with the ziglang package, on any system, for the wheel tag ONNXSHIFT_PLATFORM.
set(ONNXSHIFT_PLATFORM "$ENV{ONNXSHIFT_PLATFORM}" CACHE STRING "A wheel's platform tag, such as win_amd64.")
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ONNXSHIFT_PLATFORM ONNXSHIFT_ZIG)

if(ONNXSHIFT_PLATFORM MATCHES "_(x86_64|amd64)$")
  set(CMAKE_SYSTEM_PROCESSOR x86_64)
  add_compile_options(-fomit-frame-pointer)  # as other compilers do: the kernels are short of registers
elseif(ONNXSHIFT_PLATFORM MATCHES "_(aarch64|arm64)$")
  set(CMAKE_SYSTEM_PROCESSOR aarch64)
else()
  message(FATAL_ERROR "ONNXSHIFT_PLATFORM must be for x86-64 or 64-bit Arm, got '${ONNXSHIFT_PLATFORM}'")
endif()

if(ONNXSHIFT_PLATFORM MATCHES "^manylinux_([0-9]+)_([0-9]+)_")
  set(CMAKE_SYSTEM_NAME Linux)
  set(system linux-gnu.${CMAKE_MATCH_1}.${CMAKE_MATCH_2})
elseif(ONNXSHIFT_PLATFORM MATCHES "^macosx_([0-9]+)_([0-9]+)_")
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_INSTALL_NAME_TOOL unused)  # CMake may insist on one
  set(system macos.${CMAKE_MATCH_1}.${CMAKE_MATCH_2})
elseif(ONNXSHIFT_PLATFORM MATCHES "^win_")
  set(CMAKE_SYSTEM_NAME Windows)
  set(system windows-gnu)
else()
  message(FATAL_ERROR "ONNXSHIFT_PLATFORM must be a manylinux, macosx or win tag, got '${ONNXSHIFT_PLATFORM}'")
endif()

get_filename_component(scripts "${Python_EXECUTABLE}" DIRECTORY)  # for an environment that is not activated
find_program(ONNXSHIFT_ZIG python-zig PATHS "${scripts}" REQUIRED)
set(CMAKE_CXX_COMPILER "${ONNXSHIFT_ZIG}" c++)
set(CMAKE_CXX_COMPILER_TARGET ${CMAKE_SYSTEM_PROCESSOR}-${system})
# Zig compiles the C++ runtime anew for each kind of link, so CMake's probes must not link.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
# Zig adds debug information unless it is told not to, and has no strip command.
set(CMAKE_CXX_FLAGS_RELEASE_INIT -g0)
set(CMAKE_MODULE_LINKER_FLAGS_RELEASE_INIT -s)
set(CMAKE_STRIP "" CACHE FILEPATH "")
set(CMAKE_CXX_ARCHIVE_CREATE "\"${ONNXSHIFT_ZIG}\" ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_APPEND "\"${ONNXSHIFT_ZIG}\" ar qs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
# Its linker writes no dependency file.
set(CMAKE_LINK_DEPENDS_USE_LINKER FALSE)

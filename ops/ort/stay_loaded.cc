#include "ort/stay_loaded.h"

#include "core/error.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace onnxshift::ort {

void stay_loaded() {
  static const wchar_t inside = 0;
#ifdef _WIN32
  HMODULE library;
  const bool pinned = GetModuleHandleExW(
      GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, &inside, &library);
#else
  Dl_info library;
  const bool pinned =
      dladdr(&inside, &library) && dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
#endif
  require(pinned, "the system would not keep the onnxshift library loaded");
}

}  // namespace onnxshift::ort

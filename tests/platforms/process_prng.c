// Windows 10 has this function and Wine 8 does not. Every module that is written in Rust imports it.
#include <windows.h>

BOOLEAN SystemFunction036(void* buffer, ULONG size);  // RtlGenRandom

__declspec(dllexport) BOOL ProcessPrng(void* buffer, SIZE_T size) { return SystemFunction036(buffer, size); }

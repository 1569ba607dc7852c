// Asynchronous copies for the emulation. See machine.h.
#pragma once

#include "machine.h"

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  emulation::start_copy(to, from, bytes);
}
inline void __pipeline_commit() { emulation::commit_copies(); }
inline void __pipeline_wait_prior(size_t batches_left) { emulation::wait_for_copies(batches_left); }

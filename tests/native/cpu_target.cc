// The CPU kernels: one target for each instruction set that was built and that this processor runs.
#include "guarded_host.h"

namespace onnxshift::testing {

std::vector<Isa> targets() { return available_isas(); }

std::unique_ptr<Host> make_host(const Conditions& conditions) {
  return std::make_unique<GuardedHost>(conditions);
}

}  // namespace onnxshift::testing

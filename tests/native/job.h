// One node with its inputs, as plain data, and the text form in which driver.py sends and receives it.
#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "core/op.h"

namespace onnxshift::testing {

// Raw bytes. The default is an absent input.
struct Array {
  Shape shape = {0};
  std::string bytes;
  bool constant = false;
  std::optional<DType> dtype = std::nullopt;  // where it is not the job's
};

struct Job {
  std::string op, domain = kDomain;
  DType dtype = DType::kFloat32;
  Attributes::Map attributes;
  std::vector<Array> inputs;

  // Valid for as long as the job is.
  Attributes lookup() const;
};

// Nothing at the end of the stream.
std::optional<Job> read_job(std::istream& in);
void write_array(std::ostream& out, const Array& array);
// One line, without the data.
std::string describe(const Job& job);

}  // namespace onnxshift::testing

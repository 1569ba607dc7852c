// Fields are separated by spaces, and a list or a run of bytes begins with its length:
//   job:   op dtype count (name kind value)... count (constant array)...
//   array: shape bytes
#include "job.h"

#include <istream>
#include <ostream>

namespace onnxshift::testing {
namespace {

template <class T>
T read(std::istream& in) {
  T value{};
  require(bool(in >> value), "the job is cut off");
  return value;
}

// Streams do not parse "nan" or "inf".
template <>
float read(std::istream& in) {
  return std::strtof(read<std::string>(in).c_str(), nullptr);
}

template <class T>
std::vector<T> read_list(std::istream& in) {
  std::vector<T> values(read<size_t>(in));
  for (T& value : values) value = read<T>(in);
  return values;
}

std::string read_bytes(std::istream& in) {
  std::string bytes(read<size_t>(in), 0);
  require(bool(in.ignore().read(bytes.data(), bytes.size())), "the job is cut off");
  return bytes;
}

Attributes::Value read_value(std::istream& in) {
  const auto kind = read<std::string>(in);
  if (kind == "int") return read<int64_t>(in);
  if (kind == "float") return read<float>(in);
  if (kind == "ints") return read_list<int64_t>(in);
  if (kind == "floats") return read_list<float>(in);
  return read_bytes(in);
}

}  // namespace

Attributes Job::lookup() const { return Attributes(domain, Attributes::in(attributes)); }

std::optional<Job> read_job(std::istream& in) {
  Job job;
  if (!(in >> job.op)) return std::nullopt;
  job.dtype = DType(read<int>(in));
  for (auto left = read<size_t>(in); left > 0; --left) {
    const auto name = read<std::string>(in);
    job.attributes[name] = read_value(in);
  }
  job.inputs.resize(read<size_t>(in));
  for (Array& input : job.inputs) {
    input.constant = read<bool>(in);
    input.shape = read_list<int64_t>(in);
    input.bytes = read_bytes(in);
  }
  return job;
}

void write_array(std::ostream& out, const Array& array) {
  for (int64_t size : array.shape) out << size << ' ';
  out << array.bytes.size() << '\n' << array.bytes;
}

std::string describe(const Job& job) {
  std::string text = job.domain + "::" + job.op + " " + name_of(job.dtype);
  for (const Array& input : job.inputs) text += " " + to_text(input.shape) + (input.constant ? "const" : "");
  for (const auto& [name, value] : job.attributes) {
    text += " " + name + "=";
    std::visit(
        [&](const auto& held) {
          if constexpr (std::is_same_v<decltype(held), const std::vector<float>&>) {
            for (float item : held) text += to_text(item) + ",";
          } else {
            text += to_text(held);
          }
        },
        value);
  }
  return text;
}

}  // namespace onnxshift::testing

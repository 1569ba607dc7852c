#include "core/attributes.h"

namespace onnxshift {

Attributes::Lookup Attributes::in(const Map& values) {
  return [&values](const char* name) {
    const auto found = values.find(name);
    return found == values.end() ? std::nullopt : std::optional(found->second);
  };
}

template <class T>
T Attributes::get(const char* name, T fallback) const {
  if (!tuned_ && std::string_view(name).rfind("session_", 0) == 0) return fallback;
  const std::optional<Value> value = lookup_(name);
  if (!value) return fallback;
  constexpr const char* kKinds[] = {"an int", "a float", "a string", "a list of ints", "a list of floats"};
  require(std::holds_alternative<T>(*value), "attribute '", name, "' must be ",
          kKinds[Value(fallback).index()], ", got ", kKinds[value->index()]);
  return std::get<T>(*value);
}

int64_t Attributes::integer(const char* name, int64_t fallback, int64_t low, int64_t high) const {
  const int64_t value = get(name, fallback);
  require(value >= low && value <= high, "attribute '", name, "' must be from ", low, " to ", high, ", got ",
          value);
  return value;
}

float Attributes::real(const char* name, float fallback) const { return get(name, fallback); }

std::vector<int64_t> Attributes::integers(const char* name, int64_t low, int64_t high) const {
  const auto values = get(name, std::vector<int64_t>());
  for (int64_t value : values) {
    require(value >= low && value <= high, "attribute '", name, "' must have values from ", low, " to ", high,
            ", got ", values);
  }
  return values;
}

std::vector<float> Attributes::reals(const char* name) const { return get(name, std::vector<float>()); }

int Attributes::choice(const char* name, std::initializer_list<const char*> options) const {
  const std::string value = get(name, std::string(*options.begin()));
  std::string listed;
  int position = 0;
  for (const char* option : options) {
    if (value == option) return position;
    listed += (position++ ? ", " : "") + std::string(option);
  }
  fail("attribute '", name, "' must be one of ", listed, ", got '", value, "'");
}

std::vector<int64_t> sized(const std::vector<int64_t>& values, const char* name, size_t count,
                           int64_t fallback) {
  if (values.empty()) return std::vector<int64_t>(count, fallback);
  require(values.size() == count, "attribute '", name, "' must have ", count, " values for this input, got ",
          values);
  return values;
}

}  // namespace onnxshift

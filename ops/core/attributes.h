// Typed, range-checked access to a node's attributes, wherever they come from.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/sizes.h"

namespace onnxshift {

constexpr const char* kDomain = "ai.onnxshift";
// Ops that a CPU session uses in memory. No saved model holds them, so they may change freely.
constexpr const char* kSessionDomain = "ai.onnxshift.session";

class Attributes {
 public:
  using Value = std::variant<int64_t, float, std::string, std::vector<int64_t>, std::vector<float>>;
  using Lookup = std::function<std::optional<Value>(const char* name)>;
  using Map = std::map<std::string, Value>;

  // Valid for as long as `values` is.
  static Lookup in(const Map& values);

  // Only the session domain sees `session_*` attributes. Function bodies ignore them, and a saved file must
  // mean the same with and without the library.
  Attributes(std::string_view domain, Lookup lookup)
      : tuned_(domain == kSessionDomain), lookup_(std::move(lookup)) {}

  int64_t integer(const char* name, int64_t fallback, int64_t low, int64_t high) const;
  bool flag(const char* name) const { return integer(name, 0, 0, 1) != 0; }
  float real(const char* name, float fallback) const;
  // A list is empty where the node does not set it.
  std::vector<int64_t> integers(const char* name, int64_t low, int64_t high) const;
  std::vector<float> reals(const char* name) const;
  // The position of a string among the options. The first is the default.
  int choice(const char* name, std::initializer_list<const char*> options) const;
  // The channel block of a tensor that a CPU session keeps blocked.
  int64_t block(const char* name) const { return integer(name, 1, 1, 64); }

 private:
  template <class T>
  T get(const char* name, T fallback) const;

  bool tuned_;
  Lookup lookup_;
};

// A list attribute of `count` values, all `fallback` where the node does not set it.
std::vector<int64_t> sized(const std::vector<int64_t>& values, const char* name, size_t count,
                           int64_t fallback);

}  // namespace onnxshift

#include "oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "run.h"

namespace onnxshift::testing {
namespace {

constexpr double kMostSteps = 8e6, kMostElements = 3e5;
using Point = std::array<int64_t, 3>;

void need(bool condition, Verdict::Kind otherwise = Verdict::kInvalid) {
  if (!condition) throw otherwise;
}

int64_t volume(const Point& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

template <class Visit>
void each_point(const Point& sizes, Visit visit) {
  int64_t flat = 0;
  for (Point p{}; p[0] < sizes[0]; ++p[0]) {
    for (p[1] = 0; p[1] < sizes[1]; ++p[1]) {
      for (p[2] = 0; p[2] < sizes[2]; ++p[2]) visit(p, flat++);
    }
  }
}

// Channels first. The axes past `rank` have size 1.
struct Image {
  int rank;
  int64_t batch, channels;
  Point sizes;
  std::vector<double> data = {};

  // The same batch, with other channels and sizes.
  Image blank(int64_t new_channels, const Point& new_sizes, double steps_each) const {
    const double count = double(std::max<int64_t>(batch, 1)) * new_channels * volume(new_sizes);
    need(count <= kMostElements && count * steps_each <= kMostSteps, Verdict::kTooLarge);
    return {rank, batch, new_channels, new_sizes,
            std::vector<double>(batch * new_channels * volume(new_sizes))};
  }
  int64_t plane(int64_t n, int64_t c) const { return (n * channels + c) * volume(sizes); }
  // Zero outside.
  double at(int64_t n, int64_t c, const Point& p) const {
    for (int a = 0; a < 3; ++a) {
      if (p[a] < 0 || p[a] >= sizes[a]) return 0;
    }
    return data[plane(n, c) + (p[0] * sizes[1] + p[1]) * sizes[2] + p[2]];
  }
  Shape shape(bool last) const {
    Shape dims(sizes.begin(), sizes.begin() + rank);
    dims.insert(last ? dims.end() : dims.begin(), channels);
    dims.insert(dims.begin(), batch);
    return dims;
  }
  // Calls move(index here, index in a tensor that holds its channels in blocks).
  template <class Move>
  void each_element(bool last, int64_t block, Move move) const {
    need(channels % block == 0);
    if (last) block = channels;
    const int64_t pixels = volume(sizes);
    for (int64_t i = 0; i < batch * channels; ++i) {
      for (int64_t p = 0; p < pixels; ++p) move(i * pixels + p, (i / block * pixels + p) * block + i % block);
    }
  }
};

struct Node {
  const Job& job;

  template <class T>
  T get(const char* name, T fallback) const {
    const auto found = job.attributes.find(name);
    if (found == job.attributes.end()) return fallback;
    need(std::holds_alternative<T>(found->second));
    return std::get<T>(found->second);
  }
  int64_t integer(const char* name, int64_t fallback, int64_t low, int64_t high) const {
    const int64_t value = get(name, fallback);
    need(low <= value && value <= high);
    return value;
  }
  int64_t block(const char* name) const { return integer(name, 1, 1, 64); }
  Shape list(const char* name, const Shape& fallback, int64_t low, int64_t high) const {
    const Shape given = get(name, Shape()), values = given.empty() ? fallback : given;
    need(values.size() == fallback.size());
    for (int64_t value : values) need(low <= value && value <= high);
    return values;
  }
  std::string word(const char* name, const std::vector<std::string>& choices) const {
    const std::string value = get(name, choices[0]);
    need(std::count(choices.begin(), choices.end(), value));
    return value;
  }

  bool has(size_t input) const { return job.inputs[input].shape != Shape{0}; }
  std::vector<double> values(size_t input, const Shape& shape) const {
    need(job.inputs[input].shape == shape);
    return values_of(job.inputs[input], job.dtype);
  }
  std::vector<double> per_channel(size_t input, int64_t count, double fallback) const {
    return has(input) ? values(input, {count}) : std::vector(count, fallback);
  }
  Image image(size_t input, bool last, int64_t block = 1) const {
    const Shape& shape = job.inputs[input].shape;
    need(shape.size() >= 3 && shape.size() <= 5 && !std::count(shape.begin() + 1, shape.end(), 0));
    Image image{
        int(shape.size()) - 2, shape[0], last ? shape.back() : shape[1], {1, 1, 1}, values(input, shape)};
    std::copy_n(shape.begin() + (last ? 1 : 2), image.rank, image.sizes.begin());
    const std::vector<double> stored = image.data;
    image.each_element(last, block, [&](int64_t here, int64_t there) { image.data[here] = stored[there]; });
    return image;
  }

  void activate(Image& y) const {
    const std::string kind = word("activation", {"none", "relu", "leaky_relu", "clip"});
    const double alpha = get("alpha", 0.0f), beta = get("beta", 0.0f);
    const bool relu = kind == "relu", leaky = kind == "leaky_relu", clip = kind == "clip";
    need(leaky ? std::isfinite(alpha) : !clip || !std::isunordered(alpha, beta), Verdict::kUnspecified);
    for (double& value : y.data) {
      if (relu && value < 0) value = 0;
      if (leaky && value < 0) value *= alpha;
      if (clip && !std::isnan(value)) value = std::min(std::max(value, alpha), beta);
    }
  }
};

Verdict stored(const Image& y, bool last, int64_t block) {
  Verdict verdict{Verdict::kValues, y.shape(last), y.data};
  y.each_element(last, block, [&](int64_t here, int64_t there) { verdict.values[there] = y.data[here]; });
  return verdict;
}

int64_t windows(int64_t padded, int64_t window, int64_t stride) {
  need(padded >= window);
  return (padded - window) / stride + 1;
}

Image dense_max(const Node& node, const Image& x) {
  const Shape kernel = node.list("max_kernel_shape", Shape(x.rank, 2), 1, 64);
  const Shape pads = node.list("max_pads", Shape(2 * x.rank, 0), 0, 63);
  Point window{1, 1, 1}, sizes = window;
  for (int a = 0; a < x.rank; ++a) {
    need(std::max(pads[a], pads[x.rank + a]) < kernel[a]);
    window[a] = kernel[a];
    sizes[a] = windows(x.sizes[a] + pads[a] + pads[x.rank + a], kernel[a], 1);
  }
  Image y = x.blank(x.channels, sizes, volume(window));
  std::fill(y.data.begin(), y.data.end(), -INFINITY);
  each_point(sizes, [&](const Point& o, int64_t flat) {
    each_point(window, [&](Point p, int64_t) {
      for (int a = 0; a < x.rank; ++a) {
        p[a] += o[a] - pads[a];
        if (p[a] < 0 || p[a] >= x.sizes[a]) return;
      }
      for (int64_t c = 0; c < x.batch * x.channels; ++c) {
        double &best = y.data[y.plane(0, c) + flat], value = x.at(0, c, p);
        if (value > best || std::isnan(value)) best = value;
      }
    });
  });
  return y;
}

// By default, each axis's binomial filter times its gain.
std::vector<float> taps_of(const Node& node, const std::string& name, const Shape& kernel,
                           const Shape& gains) {
  std::vector<float> binomial;
  for (size_t a = 0; a < kernel.size(); ++a) {
    std::vector<double> row(kernel[a]);
    row[0] = 1;
    for (int64_t n = 1; n < kernel[a]; ++n) {
      for (int64_t k = n; k >= 0; --k) row[k] = (row[k] + (k ? row[k - 1] : 0)) / 2;
    }
    for (double tap : row) binomial.push_back(float(tap) * float(gains[a]));
  }
  const std::vector<float> taps = node.get(name.c_str(), binomial);
  need(taps.empty() || taps.size() == binomial.size());
  return taps.empty() ? binomial : taps;
}

// `rule` is the border's first letter. Under the zero border, the pixel stays outside.
int64_t bordered(int64_t i, int64_t size, char rule) {
  const int64_t last = size - 1;
  if (rule == 'e' || (rule == 'r' && last == 0)) return std::clamp<int64_t>(i, 0, last);
  if (rule == 'w') return (i + 8192 * size) % size;
  return rule == 'r' ? last - std::abs(std::abs(i) % (2 * last) - last) : i;
}

// With `filters`, each channel has a whole filter in place of the taps.
Image blur(const Node& node, const Image& x, const std::vector<double>* filters = nullptr) {
  const Shape kernel = node.list("kernel_shape", Shape(x.rank, 0), 1, 64);
  const Shape strides = node.list("strides", Shape(x.rank, 2), 1, 4096);
  const std::string rule = node.word("border", {"reflect", "edge", "zero", "wrap"});
  const std::string same = node.word("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER"});
  Shape pads(2 * x.rank);
  for (int a = 0; a < x.rank; ++a) pads[a] = (kernel[a] - 1) / 2, pads[x.rank + a] = kernel[a] / 2;
  pads = node.list("pads", pads, -4096, 4096);
  const std::vector<float> taps = taps_of(node, "taps", kernel, Shape(x.rank, 1));

  Point window{1, 1, 1}, sizes = window;
  for (int a = 0; a < x.rank; ++a) {
    if (same != "NOTSET") {
      const int64_t total =
          std::max<int64_t>((x.sizes[a] - 1) / strides[a] * strides[a] + kernel[a] - x.sizes[a], 0);
      pads[a] = (total + (same == "SAME_LOWER")) / 2, pads[x.rank + a] = total - pads[a];
    }
    window[a] = kernel[a];
    sizes[a] = windows(x.sizes[a] + pads[a] + pads[x.rank + a], kernel[a], strides[a]);
  }
  Image y = x.blank(x.channels, sizes, volume(window));
  each_point(sizes, [&](const Point& o, int64_t flat) {
    each_point(window, [&](Point p, int64_t tap) {
      double weight = 1;
      for (int a = 0, first = 0; a < x.rank; first += kernel[a++]) {
        weight *= taps[first + p[a]];
        p[a] = bordered(p[a] + o[a] * strides[a] - pads[a], x.sizes[a], rule[0]);
      }
      for (int64_t c = 0; c < x.batch * x.channels; ++c) {
        if (filters) weight = (*filters)[c % x.channels * volume(window) + tap];
        y.data[y.plane(0, c) + flat] += weight * x.at(0, c, p);
      }
    });
  });
  return y;
}

Image upsample(const Node& node, const Image& x, const std::string& prefix = "") {
  need(x.rank <= 2);
  const auto list = [&](const char* name, const Shape& fallback, int64_t low, int64_t high) {
    return node.list((prefix + name).c_str(), fallback, low, high);
  };
  const Shape kernel = list("kernel_shape", Shape(x.rank, 0), 1, 64),
              strides = list("strides", Shape(x.rank, 2), 1, 4096);
  const std::string rule = node.word((prefix + "border").c_str(), {"reflect", "edge", "zero", "wrap"});
  const std::vector<float> taps = taps_of(node, prefix + "taps", kernel, strides);
  Shape pads(2 * x.rank), crops = pads;
  for (int i = 0; i < 2 * x.rank; ++i) pads[i] = (kernel[i % x.rank] - 1) / strides[i % x.rank];
  pads = list("pads", pads, 0, 4096);
  for (int i = 0; i < 2 * x.rank; ++i) {
    const double half = (kernel[i % x.rank] - strides[i % x.rank]) / 2.0;
    crops[i] = pads[i] * strides[i % x.rank] + (i < x.rank ? std::ceil(half) : std::floor(half));
  }
  crops = list("crops", crops, -4096, 4096);

  Point window{1, 1, 1}, padded = window, sizes = window;
  for (int a = 0; a < x.rank; ++a) {
    window[a] = kernel[a], padded[a] = x.sizes[a] + pads[a] + pads[x.rank + a];
    sizes[a] = (padded[a] - 1) * strides[a] + kernel[a] - crops[a] - crops[x.rank + a];
    need(sizes[a] >= 1);
  }
  Image y = x.blank(x.channels, sizes, volume(window));
  each_point(sizes, [&](const Point& o, int64_t flat) {
    each_point(window, [&](Point p, int64_t) {
      double weight = 1;
      for (int a = 0, first = 0; a < x.rank; first += kernel[a++]) {
        const int64_t start = o[a] + crops[a] - p[a];
        if (start < 0 || start % strides[a] || start / strides[a] >= padded[a]) return;
        weight *= taps[first + p[a]];
        p[a] = bordered(start / strides[a] - pads[a], x.sizes[a], rule[0]);
      }
      for (int64_t c = 0; c < x.batch * x.channels; ++c)
        y.data[y.plane(0, c) + flat] += weight * x.at(0, c, p);
    });
  });
  return y;
}

Verdict alias_free(const Node& node) {
  const Image x = node.image(0, false);
  need(x.rank == 1);
  const auto frequency = node.per_channel(1, x.channels, 0), amplitude = node.per_channel(2, x.channels, 1);
  Image u = upsample(node, x, "up_");
  for (size_t i = 0; i < u.data.size() && node.has(1); ++i) {
    const int64_t c = i / u.sizes[0] % u.channels;
    u.data[i] += amplitude[c] * std::pow(std::sin(frequency[c] * u.data[i]), 2);
  }
  node.activate(u);
  return stored(blur(node, u), false, 1);
}

Verdict blur_pool(const Node& node) {
  const bool last = node.integer("channels_last", 0, 0, 1);
  const int64_t given_block = node.block("session_block"), block = last ? 1 : given_block;
  const Image x = node.image(0, last, block);
  const auto scale = node.per_channel(1, x.channels, 1), bias = node.per_channel(2, x.channels, 0);
  Image y = node.job.op == "BlurUpsample" ? upsample(node, x)
                                          : blur(node, node.job.op == "MaxBlurPool" ? dense_max(node, x) : x);
  for (size_t i = 0; i < y.data.size(); ++i) {
    const int64_t c = i / volume(y.sizes) % y.channels;
    y.data[i] = y.data[i] * scale[c] + bias[c];
  }
  node.activate(y);
  return stored(y, last, block);
}

// `sample(n, c, tap, output, the output's flat index)` gives what one weight multiplies.
template <class Sample>
void convolve(const Image& w, int64_t group, const std::vector<double>& bias, Image& y, Sample sample) {
  std::vector<double> column(group * w.channels * volume(w.sizes));
  const int64_t depth = column.size() / group;
  for (int64_t n = 0; n < y.batch; ++n) {
    each_point(y.sizes, [&](const Point& o, int64_t flat) {
      double* next = column.data();
      for (int64_t c = 0; c < group * w.channels; ++c) {
        each_point(w.sizes, [&](const Point& t, int64_t) { *next++ = sample(n, c, t, o, flat); });
      }
      for (int64_t m = 0; m < y.channels; ++m) {
        const double* samples = &column[m / (y.channels / group) * depth];
        double sum = bias[m];
        for (int64_t k = 0; k < depth; ++k) sum += w.data[m * depth + k] * samples[k];
        y.data[y.plane(n, m) + flat] = sum;
      }
    });
  }
}

// From [M / m_block][C / c_block][tap][c_block][m_block].
Image unblock_filters(const Image& stored, int64_t m_block, int64_t c_block) {
  need(stored.batch % m_block == 0);
  Image w = stored;
  const double* next = stored.data.data();
  for (int64_t m = 0; m < w.batch; m += m_block) {
    for (int64_t c = 0; c < w.channels; c += c_block) {
      each_point({9, c_block, m_block},
                 [&](const Point& p, int64_t) { w.data[w.plane(m + p[2], c + p[1]) + p[0]] = *next++; });
    }
  }
  return w;
}

Verdict conv(const Node& node) {
  const bool alone = node.job.op == "Conv3x3", last = node.integer("channels_last", 0, 0, 1);
  const bool y_last = last != node.integer("transpose_output", 0, 0, 1);
  const Image x = node.image(0, last, node.block("session_x_block"));
  Image w = node.image(1, false);
  const Shape pads = node.list(alone ? "pads" : "conv_pads", Shape(4, 1), 0, 4096);
  need(x.rank == 2 && w.batch > 0 && w.shape(false) == Shape{w.batch, x.channels, 3, 3});
  if (alone && !last && !y_last)
    w = unblock_filters(w, node.block("session_y_block"), node.block("session_x_block"));
  const Point sizes{windows(x.sizes[0] + pads[0] + pads[2], 3, 1),
                    windows(x.sizes[1] + pads[1] + pads[3], 3, 1), 1};
  Image y = x.blank(w.batch, sizes, 9 * x.channels * (1 + 8.0 / w.batch));
  convolve(w, 1, node.per_channel(2, w.batch, 0), y, [&](int64_t n, int64_t c, Point t, Point o, int64_t) {
    return x.at(n, c, {o[0] + t[0] - pads[0], o[1] + t[1] - pads[1], 0});
  });
  const int64_t block = node.block("session_y_block");
  if (!alone) {
    node.activate(y);
    return stored(blur(node, y), y_last, block);
  }
  if (node.has(3)) {
    const Image addend = node.image(3, y_last, block);
    need(addend.shape(false) == y.shape(false));
    for (size_t i = 0; i < y.data.size(); ++i) y.data[i] += addend.data[i];
  }
  node.activate(y);
  return stored(y, y_last, block);
}

// The checked attributes of a deformable layer, and its output's sizes.
struct Deformable {
  Deformable(const Node& node, const Image& x, const Image& w)
      : logits(node.integer("mask_in_offset", 0, 0, 1)),
        xy(node.word("offset_order", {"yx", "xy"}) == "xy"),
        rank(x.rank),
        strides(node.list("strides", Shape(rank, 1), 1, 4096)),
        dilations(node.list("dilations", Shape(rank, 1), 1, 4096)),
        pads(node.list("pads", Shape(2 * rank, 0), 0, 4096)),
        group(node.integer("group", 1, 1, x.channels)),
        fields(node.integer("offset_group", 1, 1, x.channels)),
        taps(volume(w.sizes)),
        scale(node.get("offset_scale", 1.0f)) {
    need(w.rank == rank && w.batch > 0 && w.batch % group == 0 && w.channels * group == x.channels);
    need(x.channels % fields == 0 && std::isfinite(scale));
    for (int a = 0; a < rank; ++a) {
      need(w.sizes[a] <= 64);
      sizes[a] =
          windows(x.sizes[a] + pads[a] + pads[rank + a], dilations[a] * (w.sizes[a] - 1) + 1, strides[a]);
    }
  }

  // The input that is `offset`, or else `mask`, which is empty if it is absent.
  Image field(const Node& node, size_t input, bool is_offset, bool last, int64_t block = 1) const {
    if (!is_offset && !node.has(input)) return {};
    const Image given = node.image(input, last, block);
    const int64_t channels = round_up(fields * taps * (is_offset ? rank + logits : 1), block);
    need(is_offset || !logits);
    need(given.shape(false) == Image{rank, node.job.inputs[0].shape[0], channels, sizes}.shape(false));
    return given;
  }

  bool logits, xy;
  int rank;
  Shape strides, dilations, pads;
  int64_t group, fields, taps;
  double scale;
  Point sizes{1, 1, 1};
};

Verdict deform_conv(const Node& node) {
  const bool last = node.integer("channels_last", 0, 0, 1), masked = node.has(4);
  const Image x = node.image(0, last, node.block("session_x_block")), w = node.image(1, false);
  const Deformable layer(node, x, w);
  const Image offset = layer.field(node, 2, true, last, node.block("session_offset_block"));
  const Image mask = layer.field(node, 4, false, last);
  const bool logits = layer.logits, xy = layer.xy;
  const int rank = layer.rank;
  const int64_t fields = layer.fields, taps = layer.taps;

  Image y = x.blank(w.batch, layer.sizes, taps * (w.channels + 40.0 * x.channels / w.batch));
  const auto sample = [&](int64_t n, int64_t c, const Point& t, const Point& o, int64_t flat) {
    int64_t tap = c / (x.channels / fields);
    for (int i = 0; i < rank; ++i) tap = tap * w.sizes[xy ? rank - 1 - i : i] + t[xy ? rank - 1 - i : i];
    double gain = masked ? mask.data[mask.plane(n, tap) + flat] : 1, p[3] = {}, sum = 0;
    if (logits) gain = 1 / (1 + std::exp(-offset.data[offset.plane(n, fields * taps * rank + tap) + flat]));
    for (int a = 0; a < rank; ++a) {
      const int64_t centre = layer.dilations[a] * (w.sizes[a] - 1) / 2;
      const double move = offset.data[offset.plane(n, tap * rank + (xy ? rank - 1 - a : a)) + flat];
      p[a] = o[a] * layer.strides[a] - layer.pads[a] + centre +
             (t[a] * layer.dilations[a] - centre + move) * layer.scale;
      if (!(p[a] > -1 && p[a] < x.sizes[a])) return gain * 0;
    }
    each_point({2, rank > 1 ? 2 : 1, rank > 2 ? 2 : 1}, [&](Point corner, int64_t) {
      double weight = 1;
      for (int a = 0; a < rank; ++a) {
        const int64_t low = int64_t(p[a]) - (p[a] < 0);
        weight *= corner[a] ? p[a] - low : 1 - (p[a] - low);
        corner[a] += low;
      }
      sum += weight * x.at(n, c, corner);
    });
    return gain * sum;
  };
  convolve(w, layer.group, node.per_channel(3, w.batch, 0), y, sample);
  node.activate(y);
  return stored(y, last != node.integer("transpose_output", 0, 0, 1), node.block("session_y_block"));
}

// The ops of docs/integer-ops.md. Each step that it states in float32 is a float here.
struct Rounding {
  Rounding(const Node& node, const std::string& tensor)
      : lowest(node.job.dtype == DType::kInt8 ? -128 : 0),
        scale(node.get((tensor + "_scale").c_str(), 1.0f)),
        zero_point(node.integer((tensor + "_zero_point").c_str(), 0, lowest, lowest + 255)) {
    need(scale > 0 && std::isfinite(scale));
  }
  // From steps to the same, within the type. NaN gives the lowest.
  double saturated(double steps) const {
    return std::fmin(std::fmax(steps, lowest - zero_point), lowest + 255 - zero_point);
  }

  int lowest;
  float scale;
  int64_t zero_point;
};

Image centred_image(const Node& node) {
  Image x = node.image(0, true);
  need(x.rank == 2 && !std::isunordered(node.get("alpha", 0.0f), node.get("beta", 0.0f)));
  const Rounding rounding(node, "x");
  for (double& value : x.data) value -= rounding.zero_point;
  return x;
}

Verdict rescaled(const Node& node, Image y, float scale, const std::vector<double>& w_scale,
                 size_t bias_input) {
  const bool rounds = node.job.op != "QuantizedConvToFloat";
  const Rounding out(node, rounds ? "y" : "none");
  const std::vector<double> bias = node.per_channel(bias_input, y.channels, 0);
  const std::string kind = node.word("activation", {"none", "relu", "leaky_relu", "clip"});
  const float alpha = node.get("alpha", 0.0f), beta = node.get("beta", 0.0f);
  for (size_t i = 0; i < y.data.size(); ++i) {
    const int64_t c = i / volume(y.sizes) % y.channels;
    const float factor = scale * float(w_scale[c % w_scale.size()]) / out.scale;
    float steps = float(y.data[i]) * factor + float(bias[c]) / out.scale;
    if (kind == "leaky_relu" && steps < 0) steps *= alpha;
    if (!rounds && std::isnan(steps)) {
      y.data[i] = steps;
      continue;
    }
    if (kind == "relu") steps = std::fmax(steps, 0.0f);
    if (kind == "clip") steps = std::fmin(std::fmax(steps, alpha / out.scale), beta / out.scale);
    y.data[i] = rounds ? out.saturated(std::rint(steps)) + out.zero_point : steps;
  }
  return stored(y, true, 1);
}

Verdict quantized_blur(const Node& node) {
  const Image x = centred_image(node);
  const Shape kernel = node.list("kernel_shape", Shape(2, 0), 1, 64);
  const auto shared_or_own = [&](size_t input, Shape shape) {
    const Shape& given = node.job.inputs[input].shape;
    shape.insert(shape.begin(), !given.empty() && given[0] == 1 ? 1 : x.channels);
    return node.values(input, shape);
  };
  const auto w = shared_or_own(1, {1, kernel[0], kernel[1]}), w_scale = shared_or_own(2, {});
  const auto zero_points = node.has(4) ? shared_or_own(4, {}) : std::vector{0.0};
  const size_t taps = kernel[0] * kernel[1];
  std::vector<double> filters(x.channels * taps);
  for (size_t i = 0; i < filters.size(); ++i)
    filters[i] = w[i % w.size()] - zero_points[i / taps % zero_points.size()];
  const Image y = blur(node, node.job.op == "QuantizedMaxBlurPool" ? dense_max(node, x) : x, &filters);
  return rescaled(node, y, Rounding(node, "x").scale, w_scale, 3);
}

float stated_sigmoid(float logit) {
  const float x = std::clamp(logit, -16.0f, 16.0f);
  const float r = ((x - 24) * (x - 24) + 192) / ((x + 24) * (x + 24) + 192), r2 = r * r, r4 = r2 * r2;
  return 1 / (1 + r4 * r4);
}

Verdict quantized_conv(const Node& node) {
  const bool deforms = node.job.op == "QuantizedDeformConv";
  const Image x = centred_image(node), w = node.image(1, false);
  const Deformable layer(node, x, w);
  need(w.channels * layer.taps <= 65536);
  const Rounding samples(node, deforms ? "sample" : "x");
  const float unit_gain = Rounding(node, "x").scale / samples.scale * 256;
  const Image offset = deforms ? layer.field(node, 3, true, true) : Image{};
  const Image mask = deforms ? layer.field(node, 5, false, true) : Image{};
  const std::vector<double> w_scale = node.values(2, {w.batch});

  Image y = x.blank(w.batch, layer.sizes, layer.taps * (w.channels + 40.0 * x.channels / w.batch));
  const auto sample = [&](int64_t n, int64_t c, const Point& t, const Point& o, int64_t flat) {
    const int64_t tap = c / (x.channels / layer.fields) * layer.taps +
                        (layer.xy ? t[1] * w.sizes[0] + t[0] : t[0] * w.sizes[1] + t[1]);
    Point cell{}, part{};
    for (int a = 0; a < 2; ++a) {
      const int64_t centre = layer.dilations[a] * (w.sizes[a] - 1) / 2;
      const float move = deforms ? offset.data[offset.plane(n, 2 * tap + (layer.xy ? 1 - a : a)) + flat] : 0;
      const float moved = (move + float(t[a] * layer.dilations[a] - centre)) * (float(layer.scale) * 128);
      const double p = 128.0 * (o[a] * layer.strides[a] - layer.pads[a] + centre) + std::rint(moved);
      if (!(p > -128 && p < 128 * x.sizes[a])) return 0.0;
      cell[a] = std::floor(p / 128), part[a] = p - 128 * cell[a];
    }
    if (!deforms) return x.at(n, c, cell);
    const auto corner = [&](int i, int j) { return x.at(n, c, {cell[0] + i, cell[1] + j, 0}); };
    const int64_t both = (part[0] * part[1] + 64) / 128;
    const double blend = (128 - part[0] - part[1] + both) * corner(0, 0) + (part[1] - both) * corner(0, 1) +
                         (part[0] - both) * corner(1, 0) + both * corner(1, 1);
    float gain = node.has(5) ? mask.data[mask.plane(n, tap) + flat] : 1;
    if (layer.logits)
      gain = stated_sigmoid(offset.data[offset.plane(n, 2 * layer.fields * layer.taps + tap) + flat]);
    gain *= unit_gain;
    const double whole_gain = std::isnan(gain) ? 0 : std::rint(std::clamp(gain, -32512.0f, 32512.0f));
    return samples.saturated(std::floor(blend * whole_gain / 32768 + 0.5));
  };
  convolve(w, layer.group, std::vector<double>(w.batch), y, sample);
  return rescaled(node, y, samples.scale, w_scale, deforms ? 4 : 3);
}

// This file is compiled without fused multiply-adds, so positions in `Real` round as specified.
template <class Real>
Verdict roi_pool(const Node& node) {
  const bool sensitive = node.job.op == "DeformPSRoIPool";
  const Image x = node.image(0, false);
  const Shape pooled = node.list("pooled_shape", {0, 0}, 1, 1024), &given = node.job.inputs[1].shape;
  const Shape groups = sensitive ? node.list("group_shape", pooled, 1, 1024) : Shape{1, 1};
  const int64_t ratio = node.integer("sampling_ratio", sensitive, sensitive, 64);
  const Real scale = node.get("spatial_scale", 1.0f), gamma = node.get("offset_scale", 0.1f);
  need(x.rank == 2 && given.size() == 2 && x.channels % (groups[0] * groups[1]) == 0);
  need(scale > 0 && std::isfinite(scale) && std::isfinite(gamma));
  const int64_t boxes = given[0], channels = x.channels / (groups[0] * groups[1]);
  const std::vector<double> rois = node.values(1, {boxes, 5});
  const Image offset = node.has(2) ? node.image(2, false) : Image{2, boxes, 2, {pooled[0], pooled[1], 1}};
  const Shape parts = sensitive ? Shape{offset.sizes[0], offset.sizes[1]} : pooled;
  const int64_t classes = sensitive ? std::max<int64_t>(offset.channels / 2, 1) : 1;
  need(offset.shape(false) == Shape{boxes, 2 * classes, parts[0], parts[1]} && channels % classes == 0);
  need(std::max(parts[0], parts[1]) <= 1024);

  Image y = Image{2, boxes, 0, {}}.blank(channels, {pooled[0], pooled[1], 1}, 1);
  double steps = 0;
  for (int64_t r = 0; r < boxes; ++r) {
    if (!(rois[5 * r] >= 0 && rois[5 * r] < x.batch)) continue;
    each_point({classes, pooled[0], pooled[1]}, [&](const Point& bin, int64_t) {
      const Point part{bin[1] * parts[0] / pooled[0], bin[2] * parts[1] / pooled[1], 0};
      std::vector<double> inside[2];
      double divisor = 1;
      for (int a = 0; a < 2; ++a) {
        const Real low = rois[5 * r + 2 - a], high = rois[5 * r + 4 - a], half = 0.5, last = x.sizes[a] - 1;
        const Real start = (sensitive ? std::round(low) : low) * scale - half;
        const Real end = (sensitive ? std::round(high) + 1 : high) * scale - half;
        if (!(std::abs(start) <= 0x1p22 && std::abs(end) <= 0x1p22)) return;
        const Real size = sensitive ? std::max(end - start, Real(0.1)) : end - start, step = size / pooled[a];
        const Real move = node.has(2) ? offset.at(r, 2 * bin[0] + 1 - a, part) : 0;
        const Real origin = (start + bin[1 + a] * step) + (gamma * size) * move,
                   margin = sensitive ? half : 1;
        const int count = ratio ? ratio : std::ceil(step);
        need((steps += std::max(count, 0)) <= kMostSteps, Verdict::kTooLarge);
        for (int k = 0; k < count; ++k) {
          const Real p = origin + ((k + (sensitive ? 0 : half)) * step) / count;
          if (p >= -margin && p <= last + margin) inside[a].push_back(std::clamp<Real>(p, 0, last));
        }
        divisor *= sensitive ? inside[a].size() : count;
      }
      for (int64_t d = bin[0] * channels / classes; d < (bin[0] + 1) * channels / classes; ++d) {
        need((steps += 8 * inside[0].size() * inside[1].size()) <= kMostSteps, Verdict::kTooLarge);
        const int64_t c =
            (d * groups[0] + bin[1] * groups[0] / pooled[0]) * groups[1] + bin[2] * groups[1] / pooled[1];
        const double* plane = &x.data[x.plane(rois[5 * r], c)];
        const auto between = [](double p, auto read) {
          const int64_t low = p;
          return p == low ? read(low) : (1 - (p - low)) * read(low) + (p - low) * read(low + 1);
        };
        double& mean = y.data[y.plane(r, d) + bin[1] * pooled[1] + bin[2]];
        for (double down : inside[0]) {
          for (double across : inside[1]) {
            mean += between(down,
                            [&](int64_t i) {
                              return between(across, [&](int64_t j) { return plane[i * x.sizes[1] + j]; });
                            }) /
                    divisor;
          }
        }
      }
    });
  }
  return stored(y, false, 1);
}

Verdict attention(const Node& node) {
  const std::vector<Array>& inputs = node.job.inputs;
  const Shape &v = inputs[0].shape, &given = inputs[3].shape, listed = node.get("points", Shape());
  need(v.size() == 4 && !std::count(v.begin() + 1, v.end(), 0) && given.size() == 4 &&
       !inputs[1].shape.empty());
  const int64_t queries = given[1], heads = v[2], width = v[3], points = given[3],
                levels = inputs[1].shape[0];
  need(levels >= 1 && levels <= 64);
  const bool equal = listed.empty() || listed == Shape{0},
             grid = node.word("coordinates", {"unit", "grid"}) == "grid";
  const bool aligned = node.integer("align_corners", 0, 0, 1), softmax = node.integer("softmax", 0, 0, 1);
  const Shape counts =
      equal ? Shape(levels, points / levels) : node.list("points", Shape(levels), 1, 1 << 29);
  need(points > 0 && points == std::accumulate(counts.begin(), counts.end(), int64_t{0}));
  const auto integers = [&](size_t input, const Shape& shape) {
    need(inputs[input].shape == shape);
    Shape values(inputs[input].bytes.size() / sizeof(int64_t));
    std::memcpy(values.data(), inputs[input].bytes.data(), inputs[input].bytes.size());
    return values;
  };
  const Shape sides = integers(1, {levels, 2});
  Shape starts = node.has(4) ? integers(4, {levels}) : Shape{0}, level_of;
  for (int64_t l = 0; l < levels; ++l) {
    need(std::min(sides[2 * l], sides[2 * l + 1]) >= 1 &&
         std::max(sides[2 * l], sides[2 * l + 1]) <= 1 << 20);
    need(starts[l] >= 0 && starts[l] <= v[1] - sides[2 * l] * sides[2 * l + 1]);
    if (!node.has(4)) starts.push_back(starts[l] + sides[2 * l] * sides[2 * l + 1]);
    level_of.insert(level_of.end(), counts[l], l);
  }
  need(node.has(4) || starts.back() == v[1]);
  const auto value = node.values(0, v), locations = node.values(2, {v[0], queries, heads, points, 2});
  auto weights = node.values(3, {v[0], queries, heads, points});
  const auto operand = [&](size_t input, double absent) {
    const Shape s = node.has(input) ? inputs[input].shape : Shape{1, 1, 1, 1, 2};
    need(s.size() == 5 && s[4] == 2 && (s[3] == 1 || s[3] == levels || s[3] == points));
    for (int a = 0; a < 3; ++a) need(s[a] == 1 || s[a] == given[a]);
    return [s, &level_of, points, values = node.has(input) ? node.values(input, s) : std::vector(2, absent)](
               const Point& p, int64_t k, int a) {
      const int64_t entry = s[3] == points ? k : level_of[k] % s[3];
      return values[(((p[0] % s[0] * s[1] + p[1] % s[1]) * s[2] + p[2] % s[2]) * s[3] + entry) * 2 + a];
    };
  };
  const auto reference = operand(5, 0), scale = operand(6, 1);
  need(4.0 * weights.size() * width <= kMostSteps, Verdict::kTooLarge);

  Verdict y{
      Verdict::kValues, {v[0], queries, heads * width}, std::vector<double>(v[0] * queries * heads * width)};
  each_point({v[0], queries, heads}, [&](const Point& p, int64_t row) {
    double* shares = &weights[row * points];
    if (softmax) {
      const double most = *std::max_element(shares, shares + points);
      double sum = 0;
      for (int64_t k = 0; k < points; ++k) sum += shares[k] = std::exp(shares[k] - most);
      for (int64_t k = 0; k < points; ++k) shares[k] /= sum;
    }
    for (int64_t k = 0; k < points; ++k) {
      const int64_t l = level_of[k], size[2] = {sides[2 * l + 1], sides[2 * l]};
      double at[2];
      for (int a = 0; a < 2; ++a) {
        double location = reference(p, k, a) + locations[(row * points + k) * 2 + a] * scale(p, k, a);
        if (grid) location = (location + 1) / 2;
        at[a] = aligned ? location * (size[a] - 1) : location * size[a] - 0.5;
        // Whether it overflows decides where an axis of one pixel is read.
        need(!(aligned && size[a] == 1 && std::isfinite(location) && std::abs(location) > 1e38),
             Verdict::kUnspecified);
      }
      const bool inside = at[0] > -1 && at[0] < size[0] && at[1] > -1 && at[1] < size[1];
      for (int64_t c = 0; c < width; ++c) {
        double sample = 0;
        for (int corner = 0; inside && corner < 4; ++corner) {
          const int64_t j = std::floor(at[0]) + corner % 2, i = std::floor(at[1]) + corner / 2;
          if (j < 0 || j >= size[0] || i < 0 || i >= size[1]) continue;
          const int64_t pixel = p[0] * v[1] + starts[l] + i * size[0] + j;
          sample += (1 - std::abs(at[0] - j)) * (1 - std::abs(at[1] - i)) *
                    value[(pixel * heads + p[2]) * width + c];
        }
        y.values[row * width + c] += shares[k] * sample;
      }
    }
  });
  return y;
}

}  // namespace

Verdict judge(const Job& job) {
  const Node node{job};
  try {
    if (job.op == "BlurPool" || job.op == "MaxBlurPool" || job.op == "BlurUpsample") return blur_pool(node);
    if (job.op == "AliasFreeActivation") return alias_free(node);
    if (job.op == "ConvBlurPool" || job.op == "Conv3x3") return conv(node);
    if (job.op == "QuantizedBlurPool" || job.op == "QuantizedMaxBlurPool") return quantized_blur(node);
    if (job.op == "QuantizedDeformConv" || job.op == "QuantizedConvToFloat") return quantized_conv(node);
    if (job.op == "DeformAttention") return attention(node);
    if (job.op == "DeformConv") return deform_conv(node);
    if (job.op == "DeformRoIPool" || job.op == "DeformPSRoIPool") {
      return job.dtype == DType::kFloat64 ? roi_pool<double>(node) : roi_pool<float>(node);
    }
  } catch (Verdict::Kind kind) {
    return {kind};
  }
  fault("the oracle does not know " + job.op);
}

}  // namespace onnxshift::testing

#include "draw.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

namespace onnxshift::testing {
namespace {

constexpr double kMostElements = 2e5;
using Values = std::vector<double>;
using Images = std::function<void(Job&)>;  // draws the inputs that differ between runs

// Thrown where the choices add up to an input too large for a quick case.
struct TooLarge {};

class Drawer {
 public:
  Drawer(std::string_view bytes, const std::vector<Op>& ops) : bytes_(bytes) {
    const Op& op = ops[between(0, ops.size() - 1)];
    session_ = op.domain == std::string(kSessionDomain);
    job_.domain = op.domain;
    job_.op = op.name;
    job_.dtype = op.types[between(0, op.types.size() - 1)];
    quantized_ = !is_floating(job_.dtype);
    job_.inputs.resize(op.inputs.size());
    types_ = op.absent_inputs(job_.dtype);
    constant_ = !one_in(4);
    exact_ = one_in(3);
    noise_.seed(between(1, 256));
  }

  std::vector<Job> jobs(int count) {
    const bool spoiled = one_in(6);
    const Images images = quantized_                                  ? quantized()
                          : job_.op == "AliasFreeActivation"          ? alias_free()
                          : job_.op == "DeformConv"                   ? deform_conv()
                          : job_.op == "DeformAttention"              ? attention()
                          : job_.op.find("Conv") != std::string::npos ? conv()
                          : job_.op.find("RoI") != std::string::npos  ? roi_pool()
                                                                      : blur_pool();
    const bool bad_attribute = spoiled && one_in(2);
    if (bad_attribute) spoil_attribute();
    std::vector<Job> drawn(count, job_);
    for (Job& job : drawn) images(job);
    if (spoiled && !bad_attribute) spoil_input(drawn.front());
    return drawn;
  }

 private:
  int64_t between(int64_t low, int64_t high) {
    const uint8_t byte = used_ < bytes_.size() ? bytes_[used_++] : filler_() >> 8;
    return low + byte % (high - low + 1);
  }
  bool one_in(int odds) { return between(1, odds) == odds; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, choices.size() - 1)];
  }
  // Mostly up to `usual`, and now and then up to `most`.
  int64_t size(int64_t low, int64_t usual, int64_t most) { return between(low, one_in(10) ? most : usual); }
  Shape sizes(int count, int64_t low, int64_t usual, int64_t most) {
    Shape values(count, size(low, usual, most));
    if (one_in(2)) std::generate(values.begin(), values.end(), [&] { return size(low, usual, most); });
    return values;
  }
  int64_t batch() { return one_in(24) ? 0 : pick({1, 1, 1, 2, 2, 3}); }
  Shape image_sizes(int rank) {
    Shape values;
    for (int a = 1; a < rank; ++a) values.push_back(rank == 2 ? size(1, 12, 70) : size(1, 4, 9));
    values.push_back(size(1, 36 / rank, 250 / rank));
    return values;
  }
  static Shape dims(int64_t batch, int64_t channels, Shape spatial, bool last) {
    spatial.insert(last ? spatial.end() : spatial.begin(), channels);
    spatial.insert(spatial.begin(), batch);
    return spatial;
  }
  void set(const char* name, Attributes::Value value) { job_.attributes[name] = std::move(value); }
  int64_t flag(const char* name, bool value) { return set(name, int64_t{value}), value; }
  void word(const char* name, std::initializer_list<const char*> choices) {
    set(name, std::string(pick(choices)));
  }
  int64_t block(const char* name) {
    const int64_t value = session_ ? pick({1, 8, 16, 8, 16, 4, 3, 32}) : 1;
    if (session_) set(name, value);
    return value;
  }

  // Uniform within `range` of zero. In an exact job, every value is a multiple of 1/8, so that positions hit
  // pixels and bounds, and no rounding can change which pixel is read.
  Values random(const Shape& shape, double range, bool snap = false) {
    double count = 1;
    for (int64_t extent : shape) count *= extent;
    if (count > kMostElements) throw TooLarge();
    Values values(count);
    for (double& value : values) {
      value = range * (noise_() * 0x1p-30 - 1);
      if (snap && exact_) value = std::rint(value * 8) / 8;
    }
    return values;
  }
  void sprinkle(Values& values, std::initializer_list<double> specials) {
    for (int64_t left = one_in(3) ? between(1, 12) : 0; left > 0 && !values.empty(); --left) {
      values[pick<size_t>({noise_() % values.size(), noise_() % values.size(), 0, values.size() - 1})] =
          pick(specials);
    }
  }
  Array array(const Shape& shape, const Values& values, bool constant = false) {
    const DType dtype = quantized_ ? DType::kFloat32 : job_.dtype;
    Array result{shape, std::string(values.size() * size_of(dtype), 0), constant, dtype};
    with_stored_type(dtype, [&](auto stored) {
      for (size_t index = 0; index < values.size(); ++index) {
        if constexpr (std::is_same_v<decltype(stored), Half>) {
          stored = to_half(values[index]);
        } else {
          stored = values[index];
        }
        std::memcpy(&result.bytes[index * sizeof stored], &stored, sizeof stored);
      }
    });
    return result;
  }
  static Array integers(const Shape& shape, const Shape& values) {
    return {shape,
            std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int64_t))};
  }
  Array pixels(const Shape& shape) {
    Values values = random(shape, 2);
    if (exact_) sprinkle(values, {NAN, INFINITY, -INFINITY, 0});
    return array(shape, values);
  }
  void sprinkle_wild(Values& values) {
    sprinkle(values,
             {NAN, INFINITY, -INFINITY, 1e30, -1e30, 0x1p31, -0x1p31, 0x1p32, 0x1p30, 65504, -300, 1, -1});
    if (!exact_) sprinkle(values, {1e-40, -1e-40, -1e-9, 1 - 1e-7, 3e38});
  }
  Array offsets(const Shape& shape) {
    Values values = random(shape, pick({3.0, 0.5, 0.0, 20.0}), true);
    sprinkle_wild(values);
    return array(shape, values);
  }
  // Constant weights are the same in every job.
  std::function<Array()> weights(const Shape& shape, double range, bool present = true) {
    if (!present) return [] { return Array(); };
    const Array fixed = array(shape, random(shape, range), true);
    return [=] { return constant_ ? fixed : array(shape, random(shape, range)); };
  }

  void activation() {
    word("activation", {"none", "relu", "leaky_relu", "clip"});
    set("alpha", pick({-0.5f, 0.1f, 0.0f, 1.5f}));
    set("beta", pick({0.75f, 6.0f, -1.0f}));
  }

  void filter(int rank) {
    const Shape kernel = sizes(rank, 1, 5, rank == 3 ? 7 : pick({7, 9, 64}));
    set("kernel_shape", kernel);
    word("border", {"reflect", "edge", "zero", "wrap"});
    if (one_in(2)) set("strides", sizes(rank, 1, 3, 40));
    if (one_in(2)) set("pads", sizes(2 * rank, -2, 4, 30));
    if (one_in(4)) word("auto_pad", {"SAME_UPPER", "SAME_LOWER"});
    if (one_in(2)) taps("taps", kernel);
  }

  void taps(const std::string& name, const Shape& kernel) {
    std::vector<float> taps;
    for (int64_t count : kernel) {
      for (double tap : random({count}, 1 / std::sqrt(count), true)) taps.push_back(tap);
    }
    set(name.c_str(), taps);
  }

  void upsampling(int rank, const std::string& prefix) {
    const Shape kernel = sizes(rank, 1, pick({4, 12}), rank == 1 ? 64 : 13);
    set((prefix + "kernel_shape").c_str(), kernel);
    word((prefix + "border").c_str(), {"reflect", "edge", "zero", "wrap"});
    if (one_in(2)) set((prefix + "strides").c_str(), sizes(rank, 1, 4, 9));
    if (one_in(2)) set((prefix + "pads").c_str(), sizes(2 * rank, 0, 4, 30));
    if (one_in(2)) set((prefix + "crops").c_str(), sizes(2 * rank, -3, 6, 30));
    if (one_in(2)) taps(prefix + "taps", kernel);
  }

  Images alias_free() {
    const int64_t channels = size(1, 4, 20);
    upsampling(1, "up_");
    filter(1);
    activation();
    const auto frequency = weights({channels}, 1.5, !one_in(3)),
               amplitude = weights({channels}, 1, one_in(2));
    return [=](Job& job) {
      const int64_t images = batch(), length = size(1, 40, 255);
      job.inputs = {pixels({images, channels, length * pick({1, 1, 1, 11})}), frequency(), amplitude()};
    };
  }

  Images blur_pool() {
    const bool grows = job_.op == "BlurUpsample";
    const int rank = quantized_ ? 2 : pick({2, 2, 1, grows ? 2 : 3});
    const bool last = quantized_ || flag("channels_last", one_in(3));
    const int64_t multiple = block("session_block"), channels = round_up(size(1, 20, 150), multiple);
    grows ? upsampling(rank, "") : filter(rank);
    activation();
    if (job_.op.find("Max") != std::string::npos && !one_in(3)) {
      const Shape window = sizes(rank, 1, 3, 9);
      Shape pads;
      for (int a = 0; a < 2 * rank; ++a) pads.push_back(between(0, window[a % rank] - 1));
      set("max_kernel_shape", window);
      set("max_pads", pads);
    }
    const auto scale = weights({channels}, 1.5, one_in(2)), bias = weights({channels}, 1, one_in(2));
    return [=](Job& job) {
      const int64_t images = batch();
      job.inputs = {pixels(dims(images, channels, image_sizes(rank), last)), scale(), bias()};
    };
  }

  Images conv() {
    const bool alone = job_.op == "Conv3x3";
    const int64_t x_block = block("session_x_block"), channels = round_up(size(1, 36, 150), x_block);
    const int64_t y_block = block("session_y_block"), filters = round_up(size(1, 36, 150), y_block);
    const Shape pads = one_in(2) ? sizes(4, 0, 2, 9) : Shape(4, 1);
    set(alone ? "pads" : "conv_pads", pads);
    const bool last = flag("channels_last", one_in(3)), y_last = last != flag("transpose_output", one_in(4));
    activation();
    if (!alone) filter(2);
    const auto w = weights({filters, channels, 3, 3}, 0.5 / std::sqrt(channels));
    const auto bias = weights({filters}, 1, one_in(2));
    return [=](Job& job) {
      const int64_t images = batch();
      Shape spatial = image_sizes(2);
      job.inputs = {pixels(dims(images, channels, spatial, last)), w(), bias()};
      for (int a = 0; a < 2; ++a) spatial[a] = std::max<int64_t>(spatial[a] + pads[a] + pads[2 + a] - 2, 1);
      if (alone) job.inputs.push_back(one_in(2) ? pixels(dims(images, filters, spatial, y_last)) : Array());
    };
  }

  int64_t divisor(int64_t count) {
    int64_t value = one_in(3) ? count : between(1, count);
    while (count % value) --value;
    return value;
  }

  Images deform_conv() {
    const int rank = quantized_ ? 2 : pick({2, 2, 2, 1, 3});
    const bool last = quantized_ || flag("channels_last", one_in(3));
    const bool logits = flag("mask_in_offset", one_in(3));
    if (!quantized_) flag("transpose_output", one_in(4));
    const int64_t x_block = block("session_x_block"), channels = round_up(size(1, 24, 160), x_block);
    const int64_t group = one_in(2) ? 1 : divisor(channels), fields = one_in(2) ? 1 : divisor(channels);
    const int64_t y_block = block("session_y_block"), offset_block = block("session_offset_block");
    int64_t filters = group * (group > 4 ? size(1, pick({1, 3}), 17) : size(1, 36, 150));
    while (filters % y_block) filters += group;
    const Shape kernel = sizes(rank, 1, 3,
                               rank == 1   ? 64
                               : rank == 2 ? 7
                                           : 4),
                pads = sizes(2 * rank, 0, 2, 9);
    const Shape strides = sizes(rank, 1, 2, 9), dilations = sizes(rank, 1, pick({1, 2}), 5);
    set("group", group), set("offset_group", fields);
    set("pads", pads), set("strides", strides), set("dilations", dilations);
    if (one_in(3)) set("offset_scale", pick({2.0f, -0.5f, 0.0f, exact_ ? 1.5f : 0.7f}));
    word("offset_order", {"yx", "xy"});
    activation();
    const int64_t taps = checked_product(kernel);
    const auto w =
        weights(dims(filters, channels / group, kernel, false), 1.5 / std::sqrt(taps * channels / group));
    const auto bias = weights({filters}, 1, one_in(2));
    return [=](Job& job) {
      const int64_t images = batch();
      Shape spatial = image_sizes(rank), counts;
      for (int a = 0; a < rank; ++a) {
        const int64_t least = dilations[a] * (kernel[a] - 1) + 1 - pads[a] - pads[rank + a];
        spatial[a] = std::max(spatial[a], least);
        counts.push_back((spatial[a] - least) / strides[a] + 1);
      }
      const int64_t depth = round_up(fields * taps * (rank + logits), offset_block);
      job.inputs = {pixels(dims(images, channels, spatial, last)),
                    w(),
                    offsets(dims(images, depth, counts, last)),
                    bias(),
                    {}};
      if (logits || one_in(3)) return;
      const Shape shape = dims(images, fields * taps, counts, last);
      Values mask = random(shape, 1.25);
      sprinkle(mask, {NAN, 0});
      job.inputs[4] = array(shape, mask);
    };
  }

  // A byte from the middle of each float32, which is as good as random.
  static Array bytes_of(Array floats, DType dtype) {
    for (size_t index = 0; index < floats.bytes.size() / 4; ++index)
      floats.bytes[index] = floats.bytes[4 * index + 1];
    floats.bytes.resize(floats.bytes.size() / 4);
    floats.dtype = dtype;
    return floats;
  }

  // Draws the float op with the same geometry, and turns its inputs into this op's.
  Images quantized() {
    const bool blurs = job_.op.find("Blur") != std::string::npos, deforms = job_.op == "QuantizedDeformConv";
    const Images floats = blurs ? blur_pool() : deform_conv();
    job_.attributes.erase("taps");
    if (!blurs && !deforms) {
      for (const char* name : {"offset_group", "offset_scale", "offset_order", "mask_in_offset"})
        job_.attributes.erase(name);
    }
    for (const std::string tensor : {"x", "y", "sample"}) {
      if (!deforms && (tensor == "sample" || (tensor == "y" && !blurs))) continue;
      const int64_t zero_point = pick<int64_t>({between(100, 150), between(0, 255), 0, 255});
      set((tensor + "_scale").c_str(), pick({0.02f, 0.015625f, 0.03f, 0.011f, one_in(8) ? 1e-5f : 0.05f}));
      set((tensor + "_zero_point").c_str(), zero_point - (job_.dtype == DType::kInt8 ? 128 : 0));
    }
    const Shape kernel = blurs ? std::get<Shape>(job_.attributes["kernel_shape"]) : Shape();
    return [=](Job& job) {
      floats(job);
      const std::vector<Array> in = job.inputs;
      const auto count = [&] { return one_in(2) ? 1 : in[0].shape.back(); };
      const Shape filters = blurs ? Shape{count(), 1, kernel[0], kernel[1]} : in[1].shape;
      const Shape scales = {blurs ? count() : filters[0]}, points = {one_in(2) ? 0 : count()};
      Values w_scale = random(scales, 0.02 / std::sqrt(filters[1] * filters[2] * filters[3]));
      if (one_in(4)) sprinkle_wild(w_scale);
      job.inputs = {bytes_of(in[0], job.dtype),
                    bytes_of(blurs ? array(filters, random(filters, 1)) : in[1], DType::kInt8),
                    array(scales, w_scale), in[blurs || deforms ? 2 : 3]};
      if (blurs) job.inputs.push_back(bytes_of(array(points, random(points, 1)), DType::kInt8));
      if (deforms) job.inputs.insert(job.inputs.end(), {in[3], in[4]});
    };
  }

  Images roi_pool() {
    const bool sensitive = job_.op == "DeformPSRoIPool";
    const Shape pooled = sizes(2, 1, 4, 12);
    const Shape groups = !sensitive ? Shape{1, 1} : one_in(2) ? pooled : sizes(2, 1, 2, 5);
    const float scale = pick({1.0f, 0.25f, 0.3f, 4.0f});
    set("pooled_shape", pooled), set("spatial_scale", scale);
    set("sampling_ratio", one_in(2) ? sensitive : size(1, 4, 64));
    if (sensitive) set("group_shape", groups);
    if (one_in(2)) set("offset_scale", pick({0.25f, -1.0f, 0.0f, 0.01f}));
    return [=](Job& job) {
      const int64_t images = batch(), boxes = size(0, 6, 60), channels = size(1, sensitive ? 10 : 36, 255);
      const Shape spatial = image_sizes(2);
      Values rois = random({boxes, 5}, 0.7);
      for (size_t index = 0; index < rois.size(); ++index) {
        const int field = index % 5;
        rois[index] = (rois[index] + 0.5) * (field == 0 ? images : spatial[field % 2] / scale);
        if (exact_) rois[index] = std::rint(2 * rois[index]) / 2;
        if (field > 2 && rois[index] < rois[index - 2] && noise_() % 8)
          std::swap(rois[index], rois[index - 2]);
      }
      sprinkle_wild(rois);
      sprinkle(rois, {0, -2000, 900, 0x1p22, -0x1p20, 0x1p63});
      job.inputs = {pixels(dims(images, channels * groups[0] * groups[1], spatial, false)),
                    array({boxes, 5}, rois),
                    {}};
      const int64_t classes = sensitive ? divisor(channels) : 1;
      if (one_in(4)) return;
      job.inputs[2] =
          offsets(dims(boxes, 2 * classes, sensitive && one_in(2) ? sizes(2, 1, 4, 9) : pooled, false));
    };
  }

  Images attention() {
    const int64_t levels = size(1, 4, 64), heads = size(1, 4, 17), width = size(1, 36, 150);
    const bool equal = one_in(2);
    const Shape counts = equal ? Shape(levels, size(1, 4, 40)) : sizes(levels, 1, 6, 20);
    const int64_t points = std::accumulate(counts.begin(), counts.end(), int64_t{0});
    set("points", equal ? Shape{0} : counts);
    word("coordinates", {"unit", "grid"});
    flag("align_corners", one_in(3)), flag("softmax", one_in(2));
    return [=](Job& job) {
      const int64_t images = batch(), gap = one_in(2) ? between(0, 2) : -1;
      Shape sides, starts;
      int64_t total = 0;
      for (int64_t l = 0; l < levels; ++l) {
        sides.insert(sides.end(), {size(1, 5, 20), size(1, 6, 70)});
        starts.push_back(total);
        total += sides[2 * l] * sides[2 * l + 1] + std::max<int64_t>(gap, 0);
      }
      // As many queries as pixels are cut into tiles of the image.
      const int64_t queries = one_in(4) ? total : size(0, 6, 90);
      if (Shape& spoiled = one_in(2) ? sides : starts; one_in(8)) {
        const int64_t place = between(0, spoiled.size() - 1);
        spoiled[place] = one_in(2) ? wild_integer() : spoiled[place] + pick({-1, 1});
      }
      const auto operand = [&] {
        if (one_in(2)) return Array();
        const int64_t one = 1;
        const Shape shape = {pick({one, images}), pick({one, queries}), pick({one, heads}),
                             pick({one, levels, points}), 2};
        return array(shape, random(shape, 1, true));
      };
      const Shape shape = {images, queries, heads, points};
      Values locations = random({checked_product(shape), 2}, 1.25, true),
             shares = random(shape, pick({1.0, 40.0}));
      sprinkle_wild(locations);
      sprinkle(shares, {NAN, 0, -INFINITY});
      job.inputs = {pixels({images, total, heads, width}),
                    integers({levels, 2}, sides),
                    array({images, queries, heads, points, 2}, locations),
                    array(shape, shares),
                    gap < 0 ? Array() : integers({levels}, starts),
                    operand(),
                    operand()};
    };
  }

  int64_t wild_integer() {
    return pick<int64_t>({0,
                          -1,
                          1,
                          2,
                          3,
                          63,
                          64,
                          65,
                          1024,
                          1025,
                          4096,
                          4097,
                          -4096,
                          -4097,
                          INT32_MAX,
                          INT32_MIN,
                          int64_t{1} << 32,
                          (int64_t{1} << 32) + 1,
                          INT64_MAX,
                          INT64_MIN});
  }

  void spoil_attribute() {
    const auto entry = std::next(job_.attributes.begin(), between(0, job_.attributes.size() - 1));
    Attributes::Value& value = entry->second;
    if (one_in(8)) return void(job_.attributes.erase(entry));
    if (one_in(8))
      value = pick<Attributes::Value>({int64_t{1}, 1.0f, std::string("x"), Shape{1}, std::vector{1.0f}});
    if (auto* integer = std::get_if<int64_t>(&value)) *integer = wild_integer();
    if (auto* real = std::get_if<float>(&value)) *real = pick({0.0f, -1.0f, NAN, INFINITY, -INFINITY});
    if (auto* text = std::get_if<std::string>(&value)) text->pop_back();
    if (auto* reals = std::get_if<std::vector<float>>(&value)) reals->resize(between(0, 9), 0.5f);
    if (auto* list = std::get_if<Shape>(&value)) {
      if (one_in(4)) return list->resize(between(0, 7), 1);
      const int64_t place = between(0, list->size() - 1);
      (*list)[place] = wild_integer();
    }
  }

  // A host changes neither a constant nor an input's type.
  void spoil_input(Job& job) {
    const size_t index = between(0, job.inputs.size() - 1);
    Array& input = job.inputs[index];
    if (input.constant) return;
    Shape shape = input.shape;
    int64_t& extent = shape[between(0, shape.size() - 1)];
    extent = pick<int64_t>({extent + 1, std::max<int64_t>(extent - 1, 0), 0, 1, 2 * extent, 65});
    if (one_in(4)) shape.resize(between(0, 6), 1);
    const Values values = random(shape, 0.25, true);
    input = types_[index].dtype == DType::kInt64 ? integers(shape, Shape(values.size(), 1))
                                                 : array(shape, values);
    if (size_of(types_[index].dtype) == 1) input = bytes_of(input, types_[index].dtype);
  }

  std::string_view bytes_;
  size_t used_ = 0;
  std::minstd_rand filler_, noise_;
  Job job_;
  Inputs types_;
  bool session_;  // whether to set the attributes of CPU sessions
  bool constant_, exact_, quantized_;
};

}  // namespace

std::vector<Job> draw_jobs(std::string_view bytes, const std::vector<Op>& ops, int count) {
  try {
    return Drawer(bytes, ops).jobs(count);
  } catch (TooLarge) {
    return {};
  }
}

}  // namespace onnxshift::testing

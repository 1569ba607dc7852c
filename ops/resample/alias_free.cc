// A piece of a signal goes up, through the activation and down again within the first-level cache. Each
// phase of the upsampled signal has a row of its own, so neither filter has to shuffle lanes.
#include "resample/cpu.h"
#include "resample/rows.h"
#include "simd/sine.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int kPiece = 2048;  // upsampled samples
constexpr int kVectors = kRegisters / 4;

template <class Real>
struct Snake {
  bool enabled;
  Real frequency, amplitude;

  template <int Count>
  ONNXSHIFT_INLINE void apply(Vec<Real> (&u)[Count]) const {
    if constexpr (std::is_same_v<Real, float>) {
      Vec<float> largest{};
      unroll<Count>([&](auto n) ONNXSHIFT_LAMBDA { largest = larger_magnitude(largest, u[n] * frequency); });
      if (__builtin_expect(!any_above(largest, kLargestQuickAngle), 1)) {
        return unroll<Count>(
            [&](auto n) ONNXSHIFT_LAMBDA { u[n] += amplitude * quick_squared_sine(u[n] * frequency); });
      }
    }
    unroll<Count>([&](auto n) ONNXSHIFT_LAMBDA { u[n] += amplitude * squared_sine<Real>(u[n] * frequency); });
  }
};

template <class Real>
void upsample_and_activate(const Real* from, const Comb comb, const Snake<Real> snake,
                           const Activation activation, int count, Real* to) {
  in_vectors<Real, kVectors, 2>(count, [&](auto vectors, int64_t i) ONNXSHIFT_LAMBDA {
    Vec<Real> u[vectors] = {};
    comb.add_to(u, from + i);
    if (snake.enabled) snake.apply(u);
    if (activation.enabled)
      unroll<vectors>([&](auto n) ONNXSHIFT_LAMBDA { u[n] = activate(u[n], activation); });
    unroll<vectors>([&](auto n) ONNXSHIFT_LAMBDA { store(to + i + n * kLanes<Real>, u[n]); });
  });
}

// Some outputs of a signal, and where in the rows of phases their samples lie. It serves every channel.
class Piece {
 public:
  Piece(const AliasFreeProblem& problem, Span outputs, int lanes, Scratch& scratch)
      : outputs(outputs), up_(problem.up) {
    const Window& down = problem.down.blur;
    read = {outputs.first * down.stride - down.pad, (outputs.end - 1) * down.stride - down.pad + down.kernel};
    // A sample in the border is a copy of one inside, which may lie beyond those that are read.
    Span computed = {std::clamp(read.first, 0, down.size - 1), std::clamp(read.end, 1, down.size)};
    each_outside(read, down.size, [&](int sample) {
      ++copy_count;
      const int source = border_index(sample, down.size, problem.border);
      if (source >= 0) computed = {std::min(computed.first, source), std::max(computed.end, source + 1)};
    });
    pixels = pixels_under(up_, computed);
    const int first_pixel = up_.place(computed.first).pixel;
    length = pixels.end - first_pixel;
    start = round_up(std::max(first_pixel - up_.place(read.first).pixel, 0), lanes);
    origin_ = first_pixel - start;
    pitch = round_up(std::max(pixels.end, up_.place(read.end).pixel + 1) - origin_, lanes) + 2 * lanes;

    Copy* next = copies = scratch.take<Copy>(copy_count);
    each_outside(read, down.size, [&](int sample) {
      const int source = border_index(sample, down.size, problem.border);
      *next++ = {index_of(sample), source < 0 ? -1 : index_of(source)};
    });
    for (int tap = 0; tap < down.kernel; ++tap) first_reads[tap] = index_of(read.first + tap);
  }

  int64_t index_of(int sample) const {
    const Place place = up_.place(sample);
    return place.phase * pitch + place.pixel - origin_;
  }

  struct Copy {
    int64_t to, from;  // -1 is a zero
  };
  Span outputs, read, pixels;
  int length;            // each row has this many computed samples
  int64_t start, pitch;  // they begin at `start`
  Copy* copies;
  int copy_count = 0;
  int64_t first_reads[kMaxKernel];  // by the first output, for each tap

 private:
  const UpAxis& up_;
  int64_t origin_;
};

template <class Stored, class Real>
void blur_down(const Real* phases, const Piece& piece, const BlurAxis& axis, Stored* y) {
  const Window down = axis.blur;
  const int count = piece.outputs.count();
  in_vectors<Real, kMostVectors, 2>(count, [&](auto vectors, int64_t i) ONNXSHIFT_LAMBDA {
    Vec<Real> sums[vectors] = {};
    for (int tap = 0; tap < std::min(down.stride, down.kernel); ++tap) {
      Comb{axis.taps, tap, down.stride, down.kernel, 1}.add_to(sums, phases + piece.first_reads[tap] + i);
    }
    unroll<vectors>([&](auto n) ONNXSHIFT_LAMBDA {
      const int64_t at = i + n * kLanes<Real>;
      if (n < vectors - 1 || at < count) store_up_to(y + at, sums[n], count - at);
    });
  });
}

// With another stride than the upsampling's, neighbouring outputs read different rows.
template <class Stored, class Real>
void blur_down_unevenly(const Real* phases, const Piece& piece, const BlurAxis& axis, int up_stride,
                        Real* ordered, Stored* y) {
  const int samples = piece.read.count(), count = piece.outputs.count(), stride = axis.blur.stride;
  for (int first = 0; first < std::min(up_stride, samples); ++first) {
    const Real* from = phases + piece.index_of(piece.read.first + first);
    for (int i = first; i < samples; i += up_stride) ordered[i] = *from++;
  }
  // Filtering every sample in vectors is quicker than gathering those that are kept.
  in_vectors<Real, 4, 4>(samples - axis.blur.kernel + 1, [&](auto vectors, int64_t i) ONNXSHIFT_LAMBDA {
    Vec<Real> sums[vectors] = {};
    Comb{axis.taps, 0, 1, axis.blur.kernel, 1}.add_to(sums, ordered + i);
    unroll<vectors>([&](auto n) ONNXSHIFT_LAMBDA { store(ordered + i + n * kLanes<Real>, sums[n]); });
  });
  for (int i = 0; i < count; ++i) ordered[i] = ordered[i * stride];
  for (int i = 0; i < count; i += kLanes<Real>) store_up_to(y + i, load(ordered + i), count - i);
}

template <class Stored>
void run(const AliasFreeProblem& problem, Stored* y, Runtime& runtime) {
  using Real = RealOf<Stored>;
  const UpAxis& up = problem.up;
  const Window& down = problem.down.blur;
  Scratch shared(runtime);
  const Real* frequencies =
      channel_values<Real>(problem.frequency, problem.dtype, problem.channels, 0, shared);
  const Real* amplitudes =
      channel_values<Real>(problem.amplitude, problem.dtype, problem.channels, 1, shared);

  // Under the wrap border, a piece at one end would compute all that lies between the ends anyway.
  const int longest = problem.border == Border::kWrap ? down.output : std::max(kPiece / down.stride, 1);
  const int even = int(ceil_div(down.output, ceil_div(down.output, longest)));
  const int piece_outputs = std::min<int>(round_up(even, kLanes<Real>), longest);
  const int64_t signals = problem.batch * problem.channels, pieces = ceil_div(down.output, piece_outputs);
  const int64_t tasks = tasks_for(double(signals) * (down.size + 200));
  parallel_ranges(
      runtime, signals * pieces, ceil_div(signals * pieces, tasks),
      [&](int64_t item, int64_t end, Scratch& scratch) {
        while (item < end) {
          scratch.rewind();
          const int first = int(item / signals) * piece_outputs;
          const Piece piece(problem, {first, std::min(first + piece_outputs, down.output)}, kLanes<Real>,
                            scratch);
          Real* padded = take_zeros<Real>(scratch, piece.pixels.count());
          Real* phases = take_zeros<Real>(scratch, checked_product({up.stride, piece.pitch}));
          Real* ordered = up.stride == down.stride ? nullptr : take_zeros<Real>(scratch, piece.read.count());
          const Real* first_pixel = padded + up.terms(0) - 1;
          for (int64_t signal = item % signals; signal < signals && item < end; ++signal, ++item) {
            const int64_t channel = signal % problem.channels;
            const Stored* x = static_cast<const Stored*>(problem.x) + signal * up.size;
            const Snake<Real> snake{problem.frequency != nullptr, frequencies[channel], amplitudes[channel]};
            copy_with_border(&x, 1, up, problem.up_border, piece.pixels, 1, padded);
            for (int phase = 0; phase < up.stride; ++phase) {
              upsample_and_activate(first_pixel, Comb::of_phase(up, phase, 1), snake, problem.activation,
                                    piece.length, phases + phase * piece.pitch + piece.start);
            }
            for (int i = 0; i < piece.copy_count; ++i) {
              phases[piece.copies[i].to] = piece.copies[i].from < 0 ? 0 : phases[piece.copies[i].from];
            }
            Stored* out = y + signal * down.output + first;
            ordered ? blur_down_unevenly(phases, piece, problem.down, up.stride, ordered, out)
                    : blur_down(phases, piece, problem.down, out);
          }
        }
      });
}

}  // namespace

void run_alias_free(const AliasFreeProblem& problem, void* y, Runtime& runtime) {
  with_stored_type(problem.dtype,
                   [&](auto stored) { run(problem, static_cast<decltype(stored)*>(y), runtime); });
}

ONNXSHIFT_TARGET_END

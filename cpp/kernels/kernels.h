// The kernels: the loops over tensor elements. They are compiled once for each instruction set, and
// each build is reached through a table of functions.
//
// Kernels are single-threaded, allocate nothing and take pointers of any alignment. This header
// is included by the per-instruction-set objects, so it holds plain data only: an inline function
// here could be emitted with AVX instructions and handed by the linker to a baseline caller.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradpool {

// The floating-point types come first. A half type's "wide" type is float32; any other type is
// its own wide type.
enum class DType : uint8_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
};

// Every switch over these has no default, so the compiler lists what a new optimizer needs.
enum class Optimizer : uint8_t {
  kNone,
  kSgd,
  kAdam,
  kAdamW,
  kAdagrad,
  kRmsProp,
  kYogi,
  kSparseAdam
};

// An optimizer and its hyperparameters, under the names torch.optim gives them.
struct Rule {
  Optimizer optimizer = Optimizer::kNone;
  double lr = 0, momentum = 0, dampening = 0, weight_decay = 0;
  double beta1 = 0, beta2 = 0, eps = 0, alpha = 0;
  bool nesterov = false, centered = false;
};

// One input of a weighted sum.
struct Term {
  const void* data = nullptr;
  double coefficient = 1;
  bool wide = false;  // holds the wide type rather than the tensor's
};

inline constexpr int kStateSlots = 3;  // the most arrays that an optimizer keeps for a tensor
inline constexpr size_t kTrimRowBytes = 256;  // the workspace that a trimmed mean needs for a term

// One fused pass over a floating-point tensor. With p the parameter, for each element:
//
//   c = (sum of coefficient * term, in order, + keep * p) / divisor
//   without a rule: outputs = c
//   with a rule:    g = towards ? p - c : c
//                   outputs = p after one step on g * clip * clip_again
//
// With `trims`, a trimmed mean replaces the sum. The values coefficient * term are sorted, with -0
// below +0 and NaN above infinity; `dropped` are left out at each end; and the rest are averaged.
// A term without data is zeros, and no term is wide.
//
// An output may be the very array of a term or of the parameter, but not a shifted part of one.
struct Pass {
  DType dtype = DType::kFloat32;
  const Term* terms = nullptr;
  size_t term_count = 0;
  double keep = 0, divisor = 1;
  double clip = 1, clip_again = 1;  // two factors, for a product too small for the dtype
  double norm_scale = 1;            // for sum_squares
  bool towards = false;

  bool trims = false;
  bool blends = false;        // add (1 - coefficient) * p to each value before sorting
  uint32_t dropped = 0;       // less than half of term_count
  void* workspace = nullptr;  // kTrimRowBytes for each term, on a cache line; this thread's alone

  const Rule* rule = nullptr;
  bool first_momentum = false;  // SGD has no momentum yet, and starts it as the gradient
  double correction1 = 1;       // Adam's 1 - beta1^step
  double correction2 = 1;       // Adam's sqrt(1 - beta2^step)
  // In the wide type. SGD: momentum. Adam and Yogi: mean, square. Adagrad: sum. RMSprop: square,
  // momentum, mean.
  void* state[kStateSlots] = {};

  const void* parameter = nullptr;  // read only with a rule, `blends` or a nonzero `keep`
  // A half type's float32 copy, or null. An element counts only while it still rounds to the
  // parameter's, so zeroed memory is a valid start and the master follows outside edits.
  void* master = nullptr;

  void* const* outputs = nullptr;
  size_t output_count = 0;
  bool wide_outputs = false;
  bool stream = false;        // write the outputs past the cache,
  size_t cached_outputs = 0;  // except for the first so many
  bool checks = false;        // see Kernels::run
};

// A way to reduce values that involves no rounding.
enum class Fold : uint8_t { kSum, kMax, kMin };

// Which values a scan refuses.
enum class Check : uint8_t { kNothing, kNan, kNonFinite };

inline constexpr size_t kInt8Block = 256, kInt4Block = 64;  // elements that share a scale

// Converts finite floats to one of the integer formats of compression/codec.h, and back.
struct Quantizer {
  void (*encode)(const float* values, size_t count, std::byte* to);
  void (*decode)(const std::byte* from, size_t count, float* values);
};

// One build of the kernels.
struct Kernels {
  const char* name;

  // Runs the elements [begin, end) of a pass. Streamed writes are fenced on return. With a rule,
  // returns roughly the sum of g^2, for monitoring: it is added in the wide type, where it may
  // overflow or lose small squares, but it is 0 only if every g is. Without one it returns 0,
  // unless the pass `checks` and some c is not finite.
  double (*run)(const Pass& pass, size_t begin, size_t end);

  // The sum of (g * norm_scale)^2 over [begin, end), with c for g if there is no rule. It is added
  // in float64, in an order that every instruction set shares. Writes only to the workspace.
  double (*sum_squares)(const Pass& pass, size_t begin, size_t end);

  // Folds the elements [begin, end) of one or more inputs into `output`, which may be one of them.
  // Integer sums wrap, a boolean sum is "or", and NaNs pass through. Floating-point sums belong
  // to `run`.
  void (*fold)(Fold fold, DType dtype, const Term* terms, size_t term_count, void* output,
               size_t begin, size_t end);

  // Checks `bytes` bytes of `source`, and copies them to `target` unless that is null. Returns
  // whether all values passed.
  bool (*scan)(DType dtype, Check check, const void* source, void* target, size_t bytes,
               bool stream);

  // A scan of `source` into `slot`, which first moves what the slot held to `target`. The three
  // must not overlap.
  bool (*relay)(DType dtype, Check check, const void* source, void* slot, void* target,
                size_t bytes, bool stream);

  Quantizer int8, int4;
};

}  // namespace gradpool

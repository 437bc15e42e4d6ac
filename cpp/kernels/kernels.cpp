// Compiled once for each instruction set, which GRADPOOL_ISA names. Uses nothing from the standard
// library that has code: see kernels.h.
#include "kernels/kernels.h"

#include "kernels/fold.h"
#include "kernels/fused.h"
#include "kernels/quantize.h"
#include "kernels/scan.h"
#include "kernels/simd.h"

namespace gradpool {
namespace {

// Calls `body` with the format of a floating-point dtype.
template <class Body>
auto with_float_format(DType dtype, Body body) {
  if (dtype == DType::kFloat64) return body(Float64{});
  if (dtype == DType::kFloat16) return body(Float16{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  return body(Float32{});
}

double run(const Pass& pass, size_t begin, size_t end) {
  return with_float_format(pass.dtype,
                           [&]<class F>(F) { return run_format<Batched<F>>(pass, begin, end); });
}

double sum_squares(const Pass& pass, size_t begin, size_t end) {
  return with_float_format(
      pass.dtype, [&]<class F>(F) { return sum_squares_format<Batched<F>>(pass, begin, end); });
}

void fold(Fold op, DType dtype, const Term* terms, size_t term_count, void* output, size_t begin,
          size_t end) {
  const auto integers = [&]<class T, class Unsigned>(T, Unsigned) {
    fold_format<Integer<T>, Integer<Unsigned>>(op, terms, term_count, output, begin, end);
  };
  switch (dtype) {
    case DType::kBool:
      if (op == Fold::kSum) op = Fold::kMax;
      [[fallthrough]];
    case DType::kUInt8:
      return integers(uint8_t{}, uint8_t{});
    case DType::kInt8:
      return integers(int8_t{}, uint8_t{});
    case DType::kUInt16:
      return integers(uint16_t{}, uint16_t{});
    case DType::kInt16:
      return integers(int16_t{}, uint16_t{});
    case DType::kUInt32:
      return integers(uint32_t{}, uint32_t{});
    case DType::kInt32:
      return integers(int32_t{}, uint32_t{});
    case DType::kUInt64:
      return integers(uint64_t{}, uint64_t{});
    case DType::kInt64:
      return integers(int64_t{}, uint64_t{});
    default:
      return with_float_format(
          dtype, [&]<class F>(F) { fold_format<F>(op, terms, term_count, output, begin, end); });
  }
}

}  // namespace

#define GRADPOOL_QUOTE(name) #name
#define GRADPOOL_NAME(name) GRADPOOL_QUOTE(name)

namespace GRADPOOL_ISA {
extern const Kernels kKernels;
const Kernels kKernels = {.name = GRADPOOL_NAME(GRADPOOL_ISA),
                          .run = run,
                          .sum_squares = sum_squares,
                          .fold = fold,
                          .scan = scan,
                          .relay = relay,
                          .int8 = {quantize_int8, dequantize_int8},
                          .int4 = {quantize_int4, dequantize_int4}};
}  // namespace GRADPOOL_ISA

}  // namespace gradpool

// Vector types as wide as the instruction set being compiled, and how each dtype is loaded into
// them and stored from them.
// Only for kernels.cpp: everything here has internal linkage.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__)
// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__) && !defined(GRADPOOL_PORTABLE)
#include <arm_neon.h>
#define GRADPOOL_NEON
#endif

#if !defined(GRADPOOL_PORTABLE) && defined(__AVX512F__)
#define GRADPOOL_AVX512
#elif !defined(GRADPOOL_PORTABLE) && defined(__AVX2__)
#define GRADPOOL_AVX2
#endif

#define GRADPOOL_INLINE inline __attribute__((always_inline))
#define GRADPOOL_INLINE_LAMBDA __attribute__((always_inline))

namespace gradpool {
namespace {

#if defined(GRADPOOL_AVX512)
constexpr size_t kVectorBytes = 64;
#elif defined(GRADPOOL_AVX2)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif
constexpr size_t kCacheLine = 64;
// Hardware prefetchers start afresh at each page, so reads ask for their own lines this far ahead.
constexpr size_t kPrefetchBytes = 2560;

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef double F64 __attribute__((vector_size(kVectorBytes)));
typedef int32_t I32 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef uint64_t U64 __attribute__((vector_size(kVectorBytes)));
typedef uint16_t U16 __attribute__((vector_size(kVectorBytes / 2)));  // as many lanes as F32

template <class To, class From>
GRADPOOL_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

GRADPOOL_INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

// The bitwise or of a vector's lanes.
GRADPOOL_INLINE uint64_t union_of_lanes(U64 words) {
  uint64_t bits = 0;
  for (size_t lane = 0; lane < sizeof(U64) / 8; ++lane) bits |= words[lane];
  return bits;
}

// Reads the first `bytes` bytes of a vector; the other lanes are zero.
template <class V>
GRADPOOL_INLINE V load(const void* from, size_t bytes = sizeof(V)) {
  V value{};
  __builtin_memcpy(&value, from, bytes);
  return value;
}

template <class V>
GRADPOOL_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

template <class V>
GRADPOOL_INLINE void load_into(V& value, const char* from) {
  value = load<V>(from);
}

// Writes past the cache where the processor can. `to` is aligned to the vector's size.
template <class V>
GRADPOOL_INLINE void store_streaming(void* to, V value) {
#if defined(__x86_64__)
  if constexpr (sizeof(V) == 8) {
    _mm_stream_si64(static_cast<long long*>(to), bits_as<long long>(value));
  } else if constexpr (sizeof(V) == 16) {
    _mm_stream_si128(static_cast<__m128i*>(to), bits_as<__m128i>(value));
  } else if constexpr (sizeof(V) == 32) {
    _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)value);
  } else {
    _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)value);
  }
#else
  store(to, value);
#endif
}

// Makes streamed writes visible before any later write, such as the one that publishes them.
GRADPOOL_INLINE void fence_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// The square root, correctly rounded on every instruction set. The loop compiles to one
// instruction.
GRADPOOL_INLINE F32 root(F32 x) {
#if defined(GRADPOOL_AVX512)
  return _mm512_sqrt_ps(x);
#elif defined(GRADPOOL_AVX2)
  return _mm256_sqrt_ps(x);
#else
  for (size_t lane = 0; lane < sizeof(x) / sizeof(float); ++lane) {
    x[lane] = __builtin_sqrtf(x[lane]);
  }
  return x;
#endif
}

GRADPOOL_INLINE F64 root(F64 x) {
#if defined(GRADPOOL_AVX512)
  return _mm512_sqrt_pd(x);
#elif defined(GRADPOOL_AVX2)
  return _mm256_sqrt_pd(x);
#else
  for (size_t lane = 0; lane < sizeof(x) / sizeof(double); ++lane) {
    x[lane] = __builtin_sqrt(x[lane]);
  }
  return x;
#endif
}

// Zero-extends each lane.
GRADPOOL_INLINE U32 extend(U16 x) {
#if defined(GRADPOOL_AVX512)
  return bits_as<U32>(_mm512_cvtepu16_epi32(bits_as<__m256i>(x)));
#elif defined(GRADPOOL_AVX2)
  return bits_as<U32>(_mm256_cvtepu16_epi32(bits_as<__m128i>(x)));
#else
  return __builtin_convertvector(x, U32);
#endif
}

// A format describes a dtype to the kernels. Stored is an element in memory and Packed a vector of
// them; Scalar and Vector are the same in arithmetic. widen() converts Packed to Vector, and
// narrow() converts back, rounding to nearest with ties to even. Plain is for dtypes that need no
// conversion.
template <class S, class V>
struct Plain {
  using Stored = S;
  using Packed = V;
  using Scalar = S;
  using Vector = V;
  static GRADPOOL_INLINE V widen(V x) { return x; }
  static GRADPOOL_INLINE V narrow(V x) { return x; }
};
using Float32 = Plain<float, F32>;
using Float64 = Plain<double, F64>;

// What the 16-bit formats share: they are computed on as float32.
struct Half {
  using Stored = uint16_t;
  using Packed = U16;
  using Scalar = float;
  using Vector = F32;
};

struct BFloat16 : Half {
  static GRADPOOL_INLINE F32 widen(U16 x) { return bits_as<F32>(extend(x) << 16); }
  static GRADPOOL_INLINE U16 narrow(F32 x) {
    const U32 bits = bits_as<U32>(x);
    const U32 rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return __builtin_convertvector((x == x ? rounded : bits | 0x00400000) >> 16, U16);
  }
};

struct Float16 : Half {
#if defined(GRADPOOL_AVX512)
  static GRADPOOL_INLINE F32 widen(U16 x) { return _mm512_cvtph_ps(bits_as<__m256i>(x)); }
  static GRADPOOL_INLINE U16 narrow(F32 x) {
    return bits_as<U16>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(GRADPOOL_AVX2)
  static GRADPOOL_INLINE F32 widen(U16 x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }
  static GRADPOOL_INLINE U16 narrow(F32 x) {
    return bits_as<U16>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(GRADPOOL_NEON)
  static GRADPOOL_INLINE F32 widen(U16 x) { return vcvt_f32_f16(bits_as<float16x4_t>(x)); }
  static GRADPOOL_INLINE U16 narrow(F32 x) { return bits_as<U16>(vcvt_f16_f32(x)); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kHalfBits = 0x3f000000;  // 0.5f, whose last place is float16's 2^-24

  static GRADPOOL_INLINE F32 widen(U16 x) {
    const U32 bits = extend(x), magnitude = bits & 0x7fff;
    const U32 normal = (magnitude << 13) + kRebias;
    const U32 subnormal = bits_as<U32>(bits_as<F32>(magnitude + kHalfBits) - 0.5f);
    const I32 order = bits_as<I32>(magnitude);
    const U32 value = order < 0x0400 ? subnormal : order < 0x7c00 ? normal : normal + kRebias;
    return bits_as<F32>(value | (bits & 0x8000) << 16);
  }
  static GRADPOOL_INLINE U16 narrow(F32 x) {
    const U32 bits = bits_as<U32>(x), magnitude = bits & 0x7fffffff;
    const U32 normal = (magnitude - kRebias + 0x0fff + ((magnitude >> 13) & 1)) >> 13;
    const U32 subnormal = bits_as<U32>(bits_as<F32>(magnitude) + 0.5f) - kHalfBits;
    const I32 order = bits_as<I32>(magnitude);
    U32 value = order < 0x38800000 ? subnormal : normal;
    value = order < 0x47800000 ? value : U32{} + 0x7c00;
    value = order <= 0x7f800000 ? value : ((magnitude >> 13) & 0x03ff) | 0x7e00;
    return __builtin_convertvector(value | ((bits >> 16) & 0x8000), U16);
  }
#endif
};

// A position in a loop over arrays, which reads and writes one vector there. With kWhole it covers
// every lane, and otherwise only the `count` elements that end a range, so that a loop's tail needs
// no scalar version of its arithmetic. The `_wide` methods are for arrays of Scalar.
template <class Format, bool kWhole>
struct Lanes {
  using Vector = typename Format::Vector;
  using Packed = typename Format::Packed;
  static constexpr size_t kNarrow = sizeof(typename Format::Stored);
  static constexpr size_t kWide = sizeof(typename Format::Scalar);
  static constexpr size_t kCount = sizeof(Vector) / kWide;

  size_t index;
  size_t count;

  GRADPOOL_INLINE size_t size() const { return kWhole ? kCount : count; }

  GRADPOOL_INLINE Vector read(const void* array, size_t ahead = kPrefetchBytes) const {
    return Format::widen(get<kNarrow, Packed>(array, ahead));
  }
  GRADPOOL_INLINE Vector read_wide(const void* array) const {
    return get<kWide, Vector>(array, kPrefetchBytes);
  }
  GRADPOOL_INLINE void write(void* array, Vector value, bool stream = false) const {
    put<kNarrow>(array, Format::narrow(value), stream);
  }
  GRADPOOL_INLINE void write_wide(void* array, Vector value, bool stream = false) const {
    put<kWide>(array, value, stream);
  }

 private:
  template <size_t kSize, class V>
  GRADPOOL_INLINE V get(const void* array, size_t ahead) const {
    const char* from = static_cast<const char*>(array) + index * kSize;
    if constexpr (!kWhole) return load<V>(from, count * kSize);
    for (size_t line = 0; line < sizeof(V); line += kCacheLine) {
      __builtin_prefetch(from + ahead + line);
    }
    V value;
    load_into(value, from);
    return value;
  }
  template <size_t kSize, class V>
  GRADPOOL_INLINE void put(void* array, V value, bool stream) const {
    char* to = static_cast<char*>(array) + index * kSize;
    if (kWhole && stream &&
        reinterpret_cast<uintptr_t>(to) % smaller(sizeof(V), kVectorBytes) == 0) {
      store_streaming(to, value);
    } else if (kWhole) {
      store(to, value);
    } else {
      __builtin_memcpy(to, &value, count * kSize);
    }
  }
};

// Calls `body` with the Lanes that cover [begin, end).
template <class Format, class Body>
GRADPOOL_INLINE void for_lanes(size_t begin, size_t end, Body&& body) {
  constexpr size_t kCount = Lanes<Format, true>::kCount;
  for (; begin + kCount <= end; begin += kCount) body(Lanes<Format, true>{begin, kCount});
  if (begin < end) body(Lanes<Format, false>{begin, end - begin});
}

}  // namespace
}  // namespace gradpool

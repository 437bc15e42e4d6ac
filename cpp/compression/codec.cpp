#include "compression/codec.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <new>
#include <stdexcept>

#include "compression/select.h"
#include "kernels/dispatch.h"
#include "kernels/pool.h"

namespace gradpool {
namespace {

static_assert(std::endian::native == std::endian::little);

using Kind = Codec::Kind;

constexpr size_t kScaleBlock = 256;  // int8 elements that share a scale
constexpr size_t kBatch = 1024;      // elements that pass through a buffer on the stack

template <class T>
T read(const std::byte* from, size_t index = 0) {
  T value;
  std::memcpy(&value, from + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write(std::byte* to, size_t index, T value) {
  std::memcpy(to + index * sizeof(T), &value, sizeof(T));
}

// Adds up to two arrays of a dtype, each narrow or wide, with the vector kernels.
void add(DType dtype, std::initializer_list<Term> terms, void* output, bool wide, size_t count) {
  Pass pass;
  pass.dtype = dtype;
  pass.terms = terms.begin();
  pass.term_count = terms.size();
  pass.outputs = &output;
  pass.output_count = 1;
  pass.wide_outputs = wide;
  kernels().run(pass, 0, count);
}

void narrow(DType dtype, const float* values, std::byte* to, size_t count) {
  if (dtype != DType::kFloat64) return add(dtype, {{values, 1, true}}, to, false, count);
  for (size_t i = 0; i < count; ++i) write<double>(to, i, values[i]);
}

void widen(DType half, const std::byte* from, float* values, size_t count) {
  add(half, {{from, 1, false}}, values, true, count);
}

DType half_type(Kind kind) { return kind == Kind::kFloat16 ? DType::kFloat16 : DType::kBFloat16; }

// The largest magnitude that survives both the encoding and the tensor's own type.
float largest(Kind kind, DType dtype) {
  constexpr float kFloat16Max = 65504, kBFloat16Max = 0x1.fep127f;
  return kind == Kind::kFloat16 || dtype == DType::kFloat16 ? kFloat16Max : kBFloat16Max;
}

template <class S>
float saturate(S value, float limit) {
  return static_cast<float>(std::min<S>(std::max<S>(value, -limit), limit));
}

// Bounds what is still owed: see Codec::Residual. `limit` is the most that one push can carry.
template <class S>
void bound(std::byte* residual, size_t count, double spike, float limit) {
  const bool forgets = std::isfinite(spike);
  const S most =
      forgets ? static_cast<S>(std::min<double>(spike, limit)) : std::numeric_limits<S>::max();
  const S instead = forgets ? 0 : most;
  for (size_t i = 0; i < count; ++i) {
    const S owed = read<S>(residual, i);
    write<S>(residual, i, std::abs(owed) > most ? std::copysign(instead, owed) : owed);
  }
}

// Rounds decoded values as the receiver's tensor will.
void round_to(DType dtype, float* values, size_t count) {
  if (!is_half(dtype)) return;
  std::byte halves[kBatch * 2];
  narrow(dtype, values, halves, count);
  widen(dtype, halves, values, count);
}

void encode_batch(Kind kind, const float* values, std::byte* to, size_t count) {
  if (kind != Kind::kInt8) return narrow(half_type(kind), values, to, count);
  for (size_t begin = 0; begin < count; begin += kScaleBlock) {
    const size_t size = std::min(kScaleBlock, count - begin);
    int32_t peak = 0;  // magnitudes order as their bits do, and integers vectorise
    for (size_t i = 0; i < size; ++i) {
      peak = std::max(peak, std::bit_cast<int32_t>(values[begin + i]) & INT32_MAX);
    }
    const float scale = std::bit_cast<float>(peak) / 127;
    write(to, 0, scale);
    to += sizeof(float);
    const float divisor = std::max(scale, std::numeric_limits<float>::min());
    constexpr float kRounder = 0x1.8p23f;  // leaves the nearest integer in the sum's low bits
    for (size_t i = 0; i < size; ++i) {
      to[i] =
          static_cast<std::byte>(std::bit_cast<uint32_t>(values[begin + i] / divisor + kRounder));
    }
    to += size;
  }
}

void decode_batch(Kind kind, const std::byte* from, float* values, size_t count) {
  if (kind != Kind::kInt8) return widen(half_type(kind), from, values, count);
  for (size_t begin = 0; begin < count; begin += kScaleBlock) {
    const size_t size = std::min(kScaleBlock, count - begin);
    const float scale = read<float>(from);
    from += sizeof(float);
    for (size_t i = 0; i < size; ++i) values[begin + i] = scale * static_cast<int8_t>(from[i]);
    from += size;
  }
}

size_t dense_bytes(Kind kind, size_t count) {
  if (kind != Kind::kInt8) return 2 * count;
  return count + (count + kScaleBlock - 1) / kScaleBlock * sizeof(float);
}

// Encodes `count` wide values, and leaves in `residual`, if given, what the encoding misses.
template <class S>
void encode_dense(Kind kind, DType dtype, const std::byte* wide, std::byte* residual, std::byte* to,
                  size_t count) {
  const float limit = largest(kind, dtype);
  float values[kBatch];
  for (size_t begin = 0; begin < count; begin += kBatch) {
    const size_t size = std::min(kBatch, count - begin);
    std::byte* const encoded = to + dense_bytes(kind, begin);
    for (size_t i = 0; i < size; ++i) values[i] = saturate(read<S>(wide, begin + i), limit);
    encode_batch(kind, values, encoded, size);
    if (!residual) continue;
    decode_batch(kind, encoded, values, size);
    round_to(dtype, values, size);
    for (size_t i = 0; i < size; ++i) {
      write<S>(residual, begin + i, read<S>(wide, begin + i) - values[i]);
    }
  }
}

void decode_dense(Kind kind, DType dtype, const std::byte* from, std::byte* to, size_t count) {
  float values[kBatch];
  for (size_t begin = 0; begin < count; begin += kBatch) {
    const size_t size = std::min(kBatch, count - begin);
    decode_batch(kind, from + dense_bytes(kind, begin), values, size);
    narrow(dtype, values, to + begin * item_size(dtype), size);
  }
}

// Takes the `kept` largest of `count` wide values out of `residual`.
template <class S>
void encode_sparse(DType dtype, std::byte* residual, std::byte* to, size_t count, size_t kept) {
  const std::vector<uint32_t> positions = largest_magnitudes<S>(residual, count, kept);
  const float limit = largest(Kind::kTopK, dtype);
  float values[kBatch];
  for (size_t begin = 0; begin < kept; begin += kBatch) {
    const size_t size = std::min(kBatch, kept - begin);
    const uint32_t* const at = positions.data() + begin;
    for (size_t i = 0; i < size; ++i) values[i] = saturate(read<S>(residual, at[i]), limit);
    round_to(dtype, values, size);
    for (size_t i = 0; i < size; ++i) {
      write(to, begin + i, at[i]);
      write(to, kept + begin + i, values[i]);
      write<S>(residual, at[i], read<S>(residual, at[i]) - values[i]);
    }
  }
}

bool decode_sparse(DType dtype, const std::byte* from, std::byte* to, size_t count, size_t kept) {
  const size_t item = item_size(dtype);
  std::memset(to, 0, count * item);
  float values[kBatch];
  std::byte narrowed[kBatch * sizeof(double)];
  size_t lowest = 0;
  for (size_t begin = 0; begin < kept; begin += kBatch) {
    const size_t size = std::min(kBatch, kept - begin);
    std::memcpy(values, from + (kept + begin) * sizeof(float), size * sizeof(float));
    narrow(dtype, values, narrowed, size);
    for (size_t i = 0; i < size; ++i) {
      const size_t position = read<uint32_t>(from, begin + i);
      if (position < lowest || position >= count) return false;
      std::memcpy(to + position * item, narrowed + i * item, item);
      lowest = position + 1;
    }
  }
  return true;
}

// The residual's tensors for those of `source`.
Views aligned_with(const Views& residual, const Views& source) {
  Views views = residual.select(source.indices);
  for (size_t i = 0; i < views.size(); ++i) {
    const Tensor& tensor = source.tensor(i);
    if (!tensor.buffer && views.tensor(i).bytes != tensor.count * wide_size(tensor.dtype)) {
      throw std::invalid_argument("a residual of another model");
    }
  }
  return views;
}

}  // namespace

Codec::Codec(Kind kind, double fraction) : kind_(kind), fraction_(fraction) {
  if (kind > Kind::kTopK || (kind == Kind::kTopK && !(fraction > 0 && fraction <= 1))) {
    throw std::invalid_argument("unknown encoding");
  }
}

bool Codec::is_raw(const Tensor& tensor) const {
  return tensor.buffer || (is_half(tensor.dtype) && kind_ <= Kind::kBFloat16);
}

size_t Codec::kept(size_t count) const {
  if (count > UINT32_MAX) throw std::invalid_argument("top-k takes tensors below 2^32 elements");
  return static_cast<size_t>(std::ceil(fraction_ * static_cast<double>(count)));
}

size_t Codec::bytes(const Tensor& tensor, size_t count) const {
  if (is_raw(tensor)) return count * item_size(tensor.dtype);
  return kind_ == Kind::kTopK ? 8 * kept(count) : dense_bytes(kind_, count);
}

size_t Codec::bytes(const Layout& layout, const std::vector<uint32_t>& indices) const {
  size_t total = 0;
  for (uint32_t index : indices) total += bytes(layout[index], layout[index].count);
  return total;
}

// Sums body(position, begin, count, the range's offset in the payload) over the pool. Top-k works
// on whole tensors.
template <class Body>
double Codec::for_ranges(const Views& views, Body body) const {
  const auto whole = [&](const Tensor& tensor) { return kind_ == Kind::kTopK && !is_raw(tensor); };
  Work work;
  std::vector<size_t> offsets{0};
  for (size_t i = 0; i < views.size(); ++i) {
    const Tensor& tensor = views.tensor(i);
    offsets.push_back(offsets.back() + bytes(tensor, tensor.count));
    if (whole(tensor) && tensor.count) {
      work.add(1, 4 * tensor.bytes);
    } else {
      work.add(tensor.count, 4 * item_size(tensor.dtype));
    }
  }
  return work.run([&](size_t i, size_t begin, size_t end) {
    const Tensor& tensor = views.tensor(i);
    return body(i, begin, whole(tensor) ? tensor.count : end - begin,
                offsets[i] + bytes(tensor, begin));
  });
}

void Codec::encode(const Views& source, const Residual* residual, std::byte* payload) const {
  if (!residual && kind_ > Kind::kBFloat16) throw std::invalid_argument("no residual");
  Views before, after;
  if (residual) {
    before = aligned_with(*residual->before, source);
    after = aligned_with(*residual->after, source);
  }
  const double failures = for_ranges(source, [&](size_t i, size_t begin, size_t count, size_t at) {
    const DType dtype = source.tensor(i).dtype;
    const std::byte* given = source.data[i] + begin * item_size(dtype);
    if (is_raw(source.tensor(i))) {
      std::memcpy(payload + at, given, count * item_size(dtype));
      return 0.0;
    }
    std::byte* owed = nullptr;
    if (residual) {
      const size_t offset = begin * wide_size(dtype);
      owed = after.data[i] + offset;
      add(dtype, {{before.data[i] + offset, 1, true}, {given, 1, false}}, owed, true, count);
      given = owed;
    }
    const bool doubles = dtype == DType::kFloat64;
    if (kind_ != Kind::kTopK) {
      (doubles ? encode_dense<double> : encode_dense<float>)(kind_, dtype, given, owed,
                                                             payload + at, count);
    } else {
      try {
        (doubles ? encode_sparse<double> : encode_sparse<float>)(dtype, owed, payload + at, count,
                                                                 kept(count));
      } catch (const std::bad_alloc&) {
        return 1.0;  // the pool's threads must not throw
      }
    }
    if (residual) {
      (doubles ? bound<double> : bound<float>)(owed, count, residual->spike, largest(kind_, dtype));
    }
    return 0.0;
  });
  if (failures > 0) throw std::bad_alloc();
}

bool Codec::decode(const std::byte* payload, const Views& target) const {
  return 0 == for_ranges(target, [&](size_t i, size_t begin, size_t count, size_t at) {
           const DType dtype = target.tensor(i).dtype;
           std::byte* const to = target.data[i] + begin * item_size(dtype);
           if (is_raw(target.tensor(i))) {
             std::memcpy(to, payload + at, count * item_size(dtype));
           } else if (kind_ != Kind::kTopK) {
             decode_dense(kind_, dtype, payload + at, to, count);
           } else if (!decode_sparse(dtype, payload + at, to, count, kept(count))) {
             return 1.0;
           }
           return 0.0;
         });
}

}  // namespace gradpool

#include "compression/codec.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <stdexcept>

#include "compression/select.h"
#include "kernels/pool.h"

namespace gradpool {
namespace {

static_assert(std::endian::native == std::endian::little);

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
    const S owed = read_element<S>(residual, i);
    write_element<S>(residual, i, std::abs(owed) > most ? std::copysign(instead, owed) : owed);
  }
}

// Rounds decoded values as the receiver's tensor will.
void round_to(DType dtype, float* values, size_t count) {
  if (!is_half(dtype)) return;
  std::byte halves[kSparseBlock * 2];
  from_floats(dtype, values, halves, count);
  to_floats(dtype, halves, values, count);
}

// Encodes `count` wide values, and leaves in `residual`, if given, what the encoding misses.
template <class S, class Format>
void encode_range(const Format& format, DType dtype, const std::byte* wide, std::byte* residual,
                  std::byte* to, size_t count) {
  const float limit = format.largest(dtype);
  float values[Format::kStep];
  for (size_t begin = 0; begin < count; begin += Format::kStep) {
    const size_t size = std::min(Format::kStep, count - begin);
    std::byte* const encoded = to + format.bytes(begin);
    for (size_t i = 0; i < size; ++i) values[i] = saturate(read_element<S>(wide, begin + i), limit);
    format.encode(values, size, encoded);
    if (!residual) continue;
    format.decode(encoded, size, values);
    round_to(dtype, values, size);
    for (size_t i = 0; i < size; ++i) {
      write_element<S>(residual, begin + i, read_element<S>(wide, begin + i) - values[i]);
    }
  }
}

template <class Format>
bool decode_range(const Format& format, DType dtype, const std::byte* from, std::byte* to,
                  size_t count) {
  float values[Format::kStep];
  for (size_t begin = 0; begin < count; begin += Format::kStep) {
    const size_t size = std::min(Format::kStep, count - begin);
    if (!format.decode(from + format.bytes(begin), size, values)) return false;
    from_floats(dtype, values, to + begin * item_size(dtype), size);
  }
  return true;
}

// The same for top-k, which takes the largest values out of `residual`: that holds them all.
template <class S>
void encode_range(const TopKEncoding& format, DType dtype, const std::byte*, std::byte* residual,
                  std::byte* to, size_t count) {
  const size_t kept = format.kept(count);
  const std::vector<uint32_t> positions = largest_magnitudes<S>(residual, count, kept);
  const float limit = format.largest(dtype);
  float values[kChunk];
  for (size_t begin = 0; begin < kept; begin += kChunk) {
    const size_t size = std::min(kChunk, kept - begin);
    const uint32_t* const at = positions.data() + begin;
    for (size_t i = 0; i < size; ++i) values[i] = saturate(read_element<S>(residual, at[i]), limit);
    round_to(dtype, values, size);
    for (size_t i = 0; i < size; ++i) {
      write_element(to, begin + i, at[i]);
      write_element(to, kept + begin + i, values[i]);
      write_element<S>(residual, at[i], read_element<S>(residual, at[i]) - values[i]);
    }
  }
}

bool decode_range(const TopKEncoding& format, DType dtype, const std::byte* from, std::byte* to,
                  size_t count) {
  const size_t item = item_size(dtype), kept = format.kept(count);
  std::memset(to, 0, count * item);
  float values[kChunk];
  std::byte narrowed[kChunk * sizeof(double)];
  size_t lowest = 0;
  for (size_t begin = 0; begin < kept; begin += kChunk) {
    const size_t size = std::min(kChunk, kept - begin);
    std::memcpy(values, from + (kept + begin) * sizeof(float), size * sizeof(float));
    from_floats(dtype, values, narrowed, size);
    for (size_t i = 0; i < size; ++i) {
      const size_t position = read_element<uint32_t>(from, begin + i);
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

Codec::Codec(Kind kind, double fraction) : format_(format_of(kind, fraction)) {}

Codec::Format Codec::format_of(Kind kind, double fraction) {
  switch (kind) {
    case Kind::kFloat16:
      return HalfEncoding{DType::kFloat16};
    case Kind::kBFloat16:
      return HalfEncoding{DType::kBFloat16};
    case Kind::kInt8:
      return kInt8Encoding;
    case Kind::kInt4:
      return kInt4Encoding;
    case Kind::kTopK:
      if (fraction > 0 && fraction <= 1) return TopKEncoding{fraction};
      break;
    case Kind::kSparseLoCo:
      if (fraction > 0 && fraction <= 1) return SparseLoCoEncoding{fraction};
  }
  throw std::invalid_argument("unknown encoding");
}

IntegerEncoding Codec::integer_encoding() const {
  if (const auto* encoding = std::get_if<IntegerEncoding>(&format_)) return *encoding;
  throw std::invalid_argument("only int8 and int4 can carry a model's changes");
}

bool Codec::is_raw(const Tensor& tensor) const {
  return tensor.buffer || (is_half(tensor.dtype) && std::holds_alternative<HalfEncoding>(format_));
}

size_t Codec::bytes(const Tensor& tensor, size_t count) const {
  if (is_raw(tensor)) return count * item_size(tensor.dtype);
  return std::visit([&](const auto& format) { return format.bytes(count); }, format_);
}

size_t Codec::bytes(const Layout& layout, const std::vector<uint32_t>& indices) const {
  size_t total = 0;
  for (uint32_t index : indices) total += bytes(layout[index], layout[index].count);
  return total;
}

// Sums body(position, begin, count, the range's offset in the payload) over the pool. Top-k works
// on whole tensors, and SparseLoCo on whole blocks.
template <class Body>
double Codec::for_ranges(const Views& views, Body body) const {
  const auto whole = [&](const Tensor& tensor) {
    return std::holds_alternative<TopKEncoding>(format_) && !is_raw(tensor);
  };
  const size_t unit =
      std::holds_alternative<SparseLoCoEncoding>(format_) ? kSparseBlock / kChunk : 1;
  Work work;  // whose ranges begin at multiples of kChunk units
  std::vector<size_t> offsets{0};
  for (size_t i = 0; i < views.size(); ++i) {
    const Tensor& tensor = views.tensor(i);
    offsets.push_back(offsets.back() + bytes(tensor, tensor.count));
    if (whole(tensor) && tensor.count) {
      work.add(1, 4 * tensor.bytes);
    } else {
      work.add((tensor.count + unit - 1) / unit, 4 * unit * item_size(tensor.dtype));
    }
  }
  return work.run([&](size_t i, size_t begin, size_t end) {
    const Tensor& tensor = views.tensor(i);
    begin *= unit;
    end = whole(tensor) ? tensor.count : std::min(end * unit, tensor.count);
    return body(i, begin, end - begin, offsets[i] + bytes(tensor, begin));
  });
}

void Codec::encode(const Views& source, const Residual* residual, std::byte* payload) const {
  if (!residual && !std::holds_alternative<HalfEncoding>(format_))
    throw std::invalid_argument("no residual");
  Views before, after;
  if (residual) {
    before = aligned_with(*residual->before, source);
    if (residual->after) after = aligned_with(*residual->after, source);
  }
  const double failures = for_ranges(source, [&](size_t i, size_t begin, size_t count, size_t at) {
    const DType dtype = source.tensor(i).dtype;
    const std::byte* given = source.data[i] + begin * item_size(dtype);
    if (is_raw(source.tensor(i))) {
      std::memcpy(payload + at, given, count * item_size(dtype));
      return 0.0;
    }
    const auto encode_as = [&]<class S>(S, const auto& format) {
      if (!residual) return encode_range<S>(format, dtype, given, nullptr, payload + at, count);
      const std::byte* const old = before.data[i] + begin * sizeof(S);
      std::byte* const result = residual->after ? after.data[i] + begin * sizeof(S) : nullptr;
      const bool direct = result && residual->old_share == 0 && residual->new_share == 1;
      const auto scratch = direct ? nullptr : std::make_unique_for_overwrite<S[]>(count);
      std::byte* const owed = direct ? result : reinterpret_cast<std::byte*>(scratch.get());
      add_terms(dtype, {{old, residual->decay, true}, {given, 1, false}}, owed, true, count);
      encode_range<S>(format, dtype, owed, owed, payload + at, count);
      if (!result) return;
      bound<S>(owed, count, residual->spike, format.largest(dtype));
      if (direct) return;
      add_terms(dtype, {{old, residual->old_share, true}, {owed, residual->new_share, true}},
                result, true, count);
      bound<S>(result, count, std::numeric_limits<double>::infinity(), 0);
    };
    try {
      std::visit(
          [&](const auto& format) {
            dtype == DType::kFloat64 ? encode_as(0.0, format) : encode_as(0.f, format);
          },
          format_);
    } catch (const std::bad_alloc&) {
      return 1.0;  // the pool's threads must not throw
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
             return 0.0;
           }
           const auto decode_as = [&](const auto& format) {
             return decode_range(format, dtype, payload + at, to, count);
           };
           return std::visit(decode_as, format_) ? 0.0 : 1.0;
         });
}

}  // namespace gradpool

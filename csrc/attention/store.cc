// XLA's entry point for RoPE on queries and keys, and for writing keys and values to a cache.
//
//   heads (T, H + 2 Hkv, D), cos and sin (T, pairs), and the operands of paged.h
//     ->  queries (T, H, D), and keys, values and scales in the same memory

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "attention/paged.h"
#include "export.h"
#include "ffi/errors.h"

namespace abele::attention {
namespace {

constexpr const char* kName = "store_in_cache";

// Storing a number takes as long as this many multiplications of a product with 4-bit weights.
constexpr double kNumberCost = 8;

struct Call {
  ffi::AnyBuffer heads, cos, sin, queries;
  Paged paged;
  bool interleaved;
};

// To nearest, with ties to even. It has no branches, so that loops over it are vectorised.
uint16_t to_half(float value) {
  int32_t bits, shifted;
  std::memcpy(&bits, &value, sizeof bits);
  const int32_t magnitude = bits & 0x7FFFFFFF, finite = std::min(magnitude, 0x47800000);
  // Adding a half leaves a subnormal's code, rounded, in the last bits.
  float sum;
  std::memcpy(&sum, &magnitude, sizeof sum);
  sum += 0.5f;
  std::memcpy(&shifted, &sum, sizeof shifted);
  const int32_t normal = (finite - 0x38000000 + 0xFFF + ((finite >> 13) & 1)) >> 13;
  const int32_t is_subnormal = -(magnitude < 0x38800000), quiet_bit = (magnitude > 0x7F800000) << 9;
  return ((bits >> 16) & 0x8000) | (is_subnormal & (shifted - 0x3F000000)) | (~is_subnormal & normal) |
         quiet_bit;
}

// To nearest, for values within +-127: the sum leaves the whole number in the last bits.
int8_t to_byte(float value) {
  const float sum = value + 0x1.8p23f;
  int32_t bits;
  std::memcpy(&bits, &sum, sizeof bits);
  return static_cast<int8_t>(bits);
}

// NaN if any is NaN. Magnitudes are in the order of their bits, and integers are vectorised.
float largest_magnitude(const float* row, int64_t depth) {
  int32_t largest = 0;
  for (int64_t d = 0; d < depth; ++d) {
    int32_t bits;
    std::memcpy(&bits, row + d, sizeof bits);
    largest = std::max(largest, bits & 0x7FFFFFFF);
  }
  float magnitude;
  std::memcpy(&magnitude, &largest, sizeof magnitude);
  return magnitude;
}

// What a row is divided by to fill the range of its type. A power of two costs float16 no precision.
float scale_for(EntryType type, const float* row, int64_t depth) {
  if (type == EntryType::kFloat32) return 1;
  const float largest = std::max(largest_magnitude(row, depth), 0x1p-100f);
  if (type == EntryType::kInt8) return largest / 127;
  return std::isfinite(largest) ? std::ldexp(1.0f, std::ilogb(largest) - 14) : 1;
}

void write(const float* __restrict row, int64_t depth, EntryType type, const Rows& target) {
  const float factor = target.scales ? 1 / (*target.scales = scale_for(type, row, depth)) : 1;
  if (type == EntryType::kFloat16) {
    std::transform(row, row + depth, reinterpret_cast<uint16_t*>(target.entries),
                   [=](float value) { return to_half(value * factor); });
  } else if (type == EntryType::kInt8) {
    std::transform(row, row + depth, reinterpret_cast<int8_t*>(target.entries),
                   [=](float value) { return to_byte(value * factor); });
  } else {
    std::copy_n(row, depth, reinterpret_cast<float*>(target.entries));
  }
}

template <bool kInterleaved>
void rotate(const float* head, const float* cos, const float* sin, int64_t pairs, int64_t depth,
            float* __restrict rotated) {
  for (int64_t i = 0; i < pairs; ++i) {
    const int64_t first = kInterleaved ? 2 * i : i, second = kInterleaved ? 2 * i + 1 : pairs + i;
    rotated[first] = head[first] * cos[i] - head[second] * sin[i];
    rotated[second] = head[second] * cos[i] + head[first] * sin[i];
  }
  std::copy(head + 2 * pairs, head + depth, rotated + 2 * pairs);
}

bool types_agree(const Call& call) {
  for (const ffi::AnyBuffer& buffer : {call.heads, call.cos, call.sin, call.queries}) {
    if (buffer.element_type() != ffi::F32) return false;
  }
  return call.paged.types_agree();
}

bool shapes_agree(const Call& call, const Batch& batch) {
  if (!batch.fits(call.queries, 3) || !batch.fits(call.heads, 3) || !batch.fits(call.cos, 2) ||
      !(call.sin.dimensions() == call.cos.dimensions()) ||
      !call.paged.shapes_agree(batch, batch.size(call.queries, 0))) {
    return false;
  }
  const int64_t tokens = batch.size(call.queries, 0), depth = batch.size(call.queries, 2);
  return batch.size(call.heads, 0) == tokens && batch.size(call.cos, 0) == tokens &&
         batch.size(call.heads, 1) == batch.size(call.queries, 1) + 2 * call.paged.heads() &&
         batch.size(call.heads, 2) == depth && call.paged.depth() == depth &&
         2 * batch.size(call.cos, 1) <= depth;
}

void store(const Call& call, const Batch& batch, int64_t index, Range tokens) {
  const Cache cache = call.paged.cache(batch, index);
  const int64_t query_heads = batch.size(call.queries, 1), depth = cache.depth,
                pairs = batch.size(call.cos, 1);
  const auto rotated = call.interleaved ? rotate<true> : rotate<false>;
  std::vector<float> key(depth);
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const int64_t slot = batch.slice<int32_t>(call.paged.slots, index)[token];
    const int64_t position = batch.slice<int32_t>(call.paged.positions, index)[token];
    float* query = batch.slice<float>(call.queries, index) + token * query_heads * depth;
    if (slot < 0) {
      std::fill_n(query, query_heads * depth, 0.0f);
      continue;
    }
    const int32_t* pages = call.paged.pages_of(batch, index, slot);
    const float* row = batch.slice<float>(call.heads, index) + token * batch.size(call.heads, 1) * depth;
    const float* cos = batch.slice<float>(call.cos, index) + token * pairs;
    const float* sin = batch.slice<float>(call.sin, index) + token * pairs;
    for (int64_t head = 0; head < query_heads; ++head, row += depth, query += depth) {
      rotated(row, cos, sin, pairs, depth, query);
    }
    for (int64_t head = 0; head < cache.heads; ++head, row += depth) {
      rotated(row, cos, sin, pairs, depth, key.data());
      write(key.data(), depth, cache.types[kKeys], rows_at(cache, pages, kKeys, head, position));
    }
    for (int64_t head = 0; head < cache.heads; ++head, row += depth) {
      write(row, depth, cache.types[kValues], rows_at(cache, pages, kValues, head, position));
    }
  }
}

ffi::Error handle(ffi::ThreadPool pool, ffi::AnyBuffer heads, ffi::AnyBuffer cos, ffi::AnyBuffer sin,
                  ffi::AnyBuffer keys, ffi::AnyBuffer values, ffi::AnyBuffer scales, ffi::AnyBuffer table,
                  ffi::AnyBuffer slots, ffi::AnyBuffer positions, ffi::AnyBuffer layer,
                  ffi::Result<ffi::AnyBuffer> queries, ffi::Result<ffi::AnyBuffer> new_keys,
                  ffi::Result<ffi::AnyBuffer> new_values, ffi::Result<ffi::AnyBuffer> new_scales,
                  bool interleaved) {
  const Call call = {heads,      cos, sin, *queries, {keys, values, scales, table, slots, positions, layer},
                     interleaved};
  if (new_keys->untyped_data() != keys.untyped_data() ||
      new_values->untyped_data() != values.untyped_data() ||
      (scales.element_count() && new_scales->untyped_data() != scales.untyped_data())) {
    return refuse(kName, "the new cache must be an alias of the old");
  }
  if (!types_agree(call)) {
    return refuse(kName,
                  "keys and values must be float32, float16 or int8, indices int32, and the rest float32");
  }
  const Batch batch(*queries, std::max<size_t>(queries->dimensions().size(), 3) - 3);
  if (!shapes_agree(call, batch)) {
    return refuse(kName, misfit({{"heads", heads},
                                 {"cos", cos},
                                 {"sin", sin},
                                 {"keys", keys},
                                 {"values", values},
                                 {"scales", scales},
                                 {"table", table},
                                 {"slots", slots},
                                 {"positions", positions},
                                 {"queries", *queries}}));
  }
  for (int64_t index = 0; index < batch.count(); ++index) {
    if (const std::string fault = call.paged.fault(batch, index); !fault.empty()) return refuse(kName, fault);
  }
  if (heads.element_count() == 0) return ffi::Error::Success();
  return batch.for_each(Workers(pool), kNumberCost * heads.element_count() / batch.count(),
                        [&](int64_t index, const Workers& workers) {
                          const Split tokens(batch.size(heads, 0), 1, workers.tasks());
                          workers.for_each(tokens.count(),
                                           [&](int64_t part) { store(call, batch, index, tokens[part]); });
                        });
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_store_in_cache(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_store_in_cache, handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<bool>("interleaved"));

}  // namespace abele::attention

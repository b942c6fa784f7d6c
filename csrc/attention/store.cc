// XLA's entry point for turning queries and keys by their positions, and writing keys and values to a cache.
//
//   heads (T, H + 2 Hkv, D), cos and sin (T, P), keys and values (L, Hkv, S, D), layer (), start ()
//     ->  queries (T, H, D), and keys and values in the same memory

#include <algorithm>
#include <cstring>
#include <vector>

#include "export.h"
#include "ffi/batch.h"
#include "ffi/errors.h"

namespace abele::attention {
namespace {

constexpr const char* kName = "store_in_cache";

struct Call {
  ffi::AnyBuffer heads, cos, sin, keys, values, layer, start, queries;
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

void turn(const float* head, const float* cos, const float* sin, int64_t pairs, int64_t depth,
          float* __restrict turned) {
  for (int64_t i = 0; i < pairs; ++i) {
    turned[i] = head[i] * cos[i] - head[pairs + i] * sin[i];
    turned[pairs + i] = head[pairs + i] * cos[i] + head[i] * sin[i];
  }
  std::copy(head + 2 * pairs, head + depth, turned + 2 * pairs);
}

bool types_agree(const Call& call) {
  const ffi::DataType cache = call.keys.element_type();
  for (const ffi::AnyBuffer& buffer : {call.heads, call.cos, call.sin, call.queries}) {
    if (buffer.element_type() != ffi::F32) return false;
  }
  return (cache == ffi::F16 || cache == ffi::F32) && call.values.element_type() == cache &&
         call.layer.element_type() == ffi::S32 && call.start.element_type() == ffi::S32;
}

bool shapes_agree(const Call& call, const Batch& batch) {
  if (!batch.fits(call.queries, 3) || !batch.fits(call.heads, 3) || !batch.fits(call.cos, 2) ||
      !batch.fits(call.keys, 4) || !batch.fits(call.layer, 0) || !batch.fits(call.start, 0) ||
      !(call.sin.dimensions() == call.cos.dimensions()) ||
      !(call.values.dimensions() == call.keys.dimensions())) {
    return false;
  }
  const int64_t tokens = batch.size(call.queries, 0), depth = batch.size(call.queries, 2);
  return batch.size(call.heads, 0) == tokens && batch.size(call.cos, 0) == tokens &&
         batch.size(call.heads, 1) == batch.size(call.queries, 1) + 2 * batch.size(call.keys, 1) &&
         batch.size(call.heads, 2) == depth && batch.size(call.keys, 3) == depth &&
         2 * batch.size(call.cos, 1) <= depth;
}

ffi::Error store(const Call& call, const Batch& batch, int64_t index) {
  const int64_t tokens = batch.size(call.queries, 0), query_heads = batch.size(call.queries, 1);
  const int64_t cache_heads = batch.size(call.keys, 1), capacity = batch.size(call.keys, 2);
  const int64_t depth = batch.size(call.keys, 3), pairs = batch.size(call.cos, 1);
  const int64_t layer = *batch.slice<int32_t>(call.layer, index),
                start = *batch.slice<int32_t>(call.start, index);
  if (layer < 0 || layer >= batch.size(call.keys, 0) || start < 0 || start + tokens > capacity) {
    return refuse(kName, std::to_string(tokens) + " tokens from position " + std::to_string(start) +
                             " of layer " + std::to_string(layer) + " are outside the cache");
  }
  const auto write = [&](const ffi::AnyBuffer& cache, int64_t head, int64_t token, const float* row) {
    const int64_t offset = ((layer * cache_heads + head) * capacity + start + token) * depth;
    if (cache.element_type() == ffi::F16) {
      std::transform(row, row + depth, batch.slice<uint16_t>(cache, index) + offset, to_half);
    } else {
      std::copy_n(row, depth, batch.slice<float>(cache, index) + offset);
    }
  };

  const float* row = batch.slice<float>(call.heads, index);
  const float *cos = batch.slice<float>(call.cos, index), *sin = batch.slice<float>(call.sin, index);
  float* query = batch.slice<float>(call.queries, index);
  std::vector<float> key(depth);
  for (int64_t token = 0; token < tokens; ++token, cos += pairs, sin += pairs) {
    for (int64_t head = 0; head < query_heads; ++head, row += depth, query += depth) {
      turn(row, cos, sin, pairs, depth, query);
    }
    for (int64_t head = 0; head < cache_heads; ++head, row += depth) {
      turn(row, cos, sin, pairs, depth, key.data());
      write(call.keys, head, token, key.data());
    }
    for (int64_t head = 0; head < cache_heads; ++head, row += depth) write(call.values, head, token, row);
  }
  return ffi::Error::Success();
}

ffi::Error handle(ffi::AnyBuffer heads, ffi::AnyBuffer cos, ffi::AnyBuffer sin, ffi::AnyBuffer keys,
                  ffi::AnyBuffer values, ffi::AnyBuffer layer, ffi::AnyBuffer start,
                  ffi::Result<ffi::AnyBuffer> queries, ffi::Result<ffi::AnyBuffer> new_keys,
                  ffi::Result<ffi::AnyBuffer> new_values) {
  const Call call = {heads, cos, sin, keys, values, layer, start, *queries};
  if (new_keys->untyped_data() != keys.untyped_data() || new_values->untyped_data() != values.untyped_data()) {
    return refuse(kName, "the new cache must be an alias of the old");
  }
  if (!types_agree(call)) {
    return refuse(kName, "the cache must be float16 or float32, layer and start int32, and the rest float32");
  }
  const Batch batch(*queries, std::max<size_t>(queries->dimensions().size(), 3) - 3);
  if (!shapes_agree(call, batch)) {
    return refuse(kName, misfit({{"heads", heads},
                                 {"cos", cos},
                                 {"sin", sin},
                                 {"keys", keys},
                                 {"values", values},
                                 {"queries", *queries}}));
  }
  for (int64_t index = 0; index < batch.count(); ++index) {
    if (ffi::Error error = store(call, batch, index); error.failure()) return error;
  }
  return ffi::Error::Success();
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_store_in_cache(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_store_in_cache, handle,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>());

}  // namespace abele::attention

// XLA's entry point for attention over a cache: checks the buffers and walks their batch axes.
//
//   queries (T, H, D), keys and values (L, Hkv, S, D), layer (), start ()  ->  output (T, H, D)

#include <algorithm>
#include <limits>

#include "attention/attend.h"
#include "export.h"
#include "ffi/batch.h"
#include "ffi/errors.h"

namespace abele::attention {
namespace {

constexpr const char* kName = "cached_attention";

// A multiplication here takes as long as this many of a one-row product with 4-bit weights.
constexpr double kMultiplicationCost = 2;

struct Call {
  ffi::AnyBuffer queries, keys, values, layer, start, output;
};

bool types_agree(const Call& call) {
  const ffi::DataType cache = call.keys.element_type();
  return call.queries.element_type() == ffi::F32 && call.output.element_type() == ffi::F32 &&
         (cache == ffi::F16 || cache == ffi::F32) && call.values.element_type() == cache &&
         call.layer.element_type() == ffi::S32 && call.start.element_type() == ffi::S32;
}

bool shapes_agree(const Call& call, const Batch& batch) {
  if (!batch.fits(call.output, 3) || !batch.fits(call.queries, 3) || !batch.fits(call.keys, 4) ||
      !batch.fits(call.values, 4) || !batch.fits(call.layer, 0) || !batch.fits(call.start, 0)) {
    return false;
  }
  const auto same = [](const ffi::AnyBuffer& a, const ffi::AnyBuffer& b, size_t rank) {
    return a.dimensions().last(rank) == b.dimensions().last(rank);
  };
  const int64_t cache_heads = batch.size(call.keys, 1);
  return same(call.queries, call.output, 3) && same(call.keys, call.values, 4) &&
         same(call.queries, call.keys, 1) && cache_heads > 0 &&
         batch.size(call.queries, 1) % cache_heads == 0 && batch.size(call.keys, 3) <= kMaxDepth &&
         batch.size(call.keys, 2) <= std::numeric_limits<int32_t>::max();
}

Problem problem_at(const Call& call, const Batch& batch, int64_t index) {
  Problem problem = {};
  problem.half_precision = call.keys.element_type() == ffi::F16;
  problem.tokens = batch.size(call.queries, 0);
  problem.cache_heads = batch.size(call.keys, 1);
  problem.group = batch.size(call.queries, 1) / problem.cache_heads;
  problem.capacity = batch.size(call.keys, 2);
  problem.depth = batch.size(call.keys, 3);
  problem.start = *batch.slice<int32_t>(call.start, index);
  const int64_t layer_bytes =
      problem.cache_heads * problem.capacity * problem.depth * (problem.half_precision ? 2 : 4);
  const int64_t offset = *batch.slice<int32_t>(call.layer, index) * layer_bytes;
  problem.queries = batch.slice<float>(call.queries, index);
  problem.keys = batch.slice<char>(call.keys, index) + offset;
  problem.values = batch.slice<char>(call.values, index) + offset;
  problem.output = batch.slice<float>(call.output, index);
  return problem;
}

ffi::Error attend_batch(const Call& call, const Batch& batch, Isa isa, const Workers& workers) {
  const int64_t layers = batch.size(call.keys, 0), capacity = batch.size(call.keys, 2);
  const int64_t tokens = batch.size(call.queries, 0);
  int64_t last_start = 0;
  for (int64_t index = 0; index < batch.count(); ++index) {
    const int64_t layer = *batch.slice<int32_t>(call.layer, index),
                  start = *batch.slice<int32_t>(call.start, index);
    if (layer < 0 || layer >= layers) {
      return refuse(kName, "layer " + std::to_string(layer) + " is outside a cache of " +
                               std::to_string(layers) + " layers");
    }
    if (start < 0 || start + tokens > capacity) {
      return refuse(kName, std::to_string(tokens) + " tokens from position " + std::to_string(start) +
                               " are outside a cache of " + std::to_string(capacity) + " positions");
    }
    last_start = std::max(last_start, start);
  }
  if (call.output.element_count() == 0) return ffi::Error::Success();

  const double per_position = 2.0 * call.output.element_count() / batch.count();
  return batch.for_each(workers, kMultiplicationCost * per_position * (last_start + (tokens + 1) / 2.0),
                        [&](int64_t index, const Workers& own_workers) {
                          attend(problem_at(call, batch, index), isa, own_workers);
                        });
}

ffi::Error handle(ffi::ThreadPool pool, ffi::AnyBuffer queries, ffi::AnyBuffer keys, ffi::AnyBuffer values,
                  ffi::AnyBuffer layer, ffi::AnyBuffer start, ffi::Result<ffi::AnyBuffer> output,
                  std::string_view kernel) {
  const Call call = {queries, keys, values, layer, start, *output};
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) return refuse(kName, cannot_run(kernel));
  if (!types_agree(call)) {
    return refuse(kName,
                  "queries and the result must be float32, keys and values both float16 or both float32, "
                  "and layer and start int32");
  }
  const Batch batch(*output, std::max<size_t>(output->dimensions().size(), 3) - 3);
  if (!shapes_agree(call, batch)) {
    return refuse(kName, misfit({{"queries", queries},
                                 {"keys", keys},
                                 {"values", values},
                                 {"layer", layer},
                                 {"start", start},
                                 {"result", *output}}));
  }
  return attend_batch(call, batch, *isa, Workers(pool));
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_cached_attention(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_cached_attention, handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("kernel"));

}  // namespace abele::attention

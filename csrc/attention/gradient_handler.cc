// XLA's entry point for the gradients of causal attention within one sequence.
//
//   queries (T, H, D), keys and values (T, Hkv, D), dy (T, H, D), slopes (H,)  ->  the first three's
//   gradients

#include <algorithm>

#include "attention/routines.h"
#include "export.h"
#include "ffi/batch.h"
#include "ffi/errors.h"
#include "isa.h"
#include "scratch.h"

namespace abele::attention {
namespace {

constexpr const char* kName = "attention_gradients";

struct Sequence {
  int64_t tokens, heads, key_heads, depth;
  const float *queries, *parts[2], *dy;
  float *dqueries, *dparts[2];
  Scoring scoring;
};

// Each head of queries has gradients of its own for the keys and values. They are then summed in one order.
void differentiate(const Sequence& s, const Routines& routines, const Workers& workers) {
  // Rows that lie an odd number of cache lines apart spread over all the sets of a cache.
  const int64_t pitch = (divide_up(s.tokens, kGradientAlignment) | 1) * kGradientAlignment;
  const int64_t plane = s.depth * pitch, group = s.heads / s.key_heads, key_pitch = s.key_heads * s.depth;
  const int64_t each_head = 2 * plane + kGradientWorkingRows * pitch;
  const Scratch scratch((2 * s.key_heads * plane + s.heads * each_head) * sizeof(float));
  float *const by_depth = scratch.as<float>(), *const of_heads = by_depth + 2 * s.key_heads * plane;

  workers.for_each(2 * s.key_heads, [&](int64_t task) {
    const float* source = s.parts[task % 2] + task / 2 * s.depth;
    float* target = by_depth + task * plane;
    std::fill_n(target, plane, 0.0f);
    for (int64_t token = 0; token < s.tokens; ++token) {
      for (int64_t d = 0; d < s.depth; ++d) target[d * pitch + token] = source[token * key_pitch + d];
    }
  });
  workers.for_each(s.heads, [&](int64_t head) {
    const float* shared = by_depth + head / group * 2 * plane;
    float* own = of_heads + head * each_head;
    std::fill_n(own, each_head, 0.0f);
    Scoring scoring = s.scoring;
    scoring.slopes += head;
    routines.gradient({s.tokens, s.depth, s.heads * s.depth, key_pitch, pitch, scoring,
                       s.queries + head * s.depth, s.dy + head * s.depth,
                       s.parts[kKeys] + head / group * s.depth, shared, shared + plane,
                       s.dqueries + head * s.depth, own, own + plane, own + 2 * plane});
  });
  workers.for_each(2 * s.key_heads, [&](int64_t task) {
    float* sums = of_heads + task / 2 * group * each_head + task % 2 * plane;
    for (int64_t member = 1; member < group; ++member) {
      for (int64_t i = 0; i < plane; ++i) sums[i] += sums[member * each_head + i];
    }
    float* target = s.dparts[task % 2] + task / 2 * s.depth;
    for (int64_t token = 0; token < s.tokens; ++token) {
      for (int64_t d = 0; d < s.depth; ++d) target[token * key_pitch + d] = sums[d * pitch + token];
    }
  });
}

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;

ffi::Error handle(ffi::ThreadPool pool, Buffer queries, Buffer keys, Buffer values, Buffer dy, Buffer slopes,
                  Result dqueries, Result dkeys, Result dvalues, std::string_view kernel, float scale,
                  float soft_cap, int64_t window) {
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) return refuse(kName, cannot_run(kernel));
  const Batch batch(*dqueries, std::max<size_t>(dqueries->dimensions().size(), 3) - 3);
  const auto are_alike = [&](std::initializer_list<Buffer> buffers) {
    return std::all_of(buffers.begin(), buffers.end(), [&](const Buffer& buffer) {
      return buffer.element_type() == ffi::F32 && buffer.element_count() > 0 && batch.fits(buffer, 3) &&
             buffer.dimensions().last(3) == buffers.begin()->dimensions().last(3);
    });
  };
  const auto wrong = [&] {
    return refuse(kName, misfit({{"queries", queries}, {"keys", keys}, {"values", values}, {"dy", dy}}));
  };
  if (!are_alike({queries, dy, *dqueries}) || !are_alike({keys, values, *dkeys, *dvalues})) return wrong();
  const int64_t tokens = batch.size(dy, 0), heads = batch.size(dy, 1), depth = batch.size(dy, 2);
  if (batch.size(keys, 0) != tokens || heads % batch.size(keys, 1) || batch.size(keys, 2) != depth ||
      depth % kGradientAlignment || depth > kMaxDepth || window < 1 || slopes.element_type() != ffi::F32 ||
      !batch.fits(slopes, 1) || batch.size(slopes, 0) != heads) {
    return wrong();
  }
  const double products = 2.5 * tokens * smaller(tokens, window) * heads * depth;
  return batch.for_each(Workers(pool), products, [&](int64_t index, const Workers& workers) {
    const auto of = [&](const Buffer& buffer) { return batch.slice<float>(buffer, index); };
    differentiate({tokens,
                   heads,
                   batch.size(keys, 1),
                   depth,
                   of(queries),
                   {of(keys), of(values)},
                   of(dy),
                   of(*dqueries),
                   {of(*dkeys), of(*dvalues)},
                   {scale, soft_cap, of(slopes), window, false}},
                  routines_of<Routines>(*isa), workers);
  });
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_attention_gradients(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_attention_gradients, handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Ret<Buffer>()
                                  .Ret<Buffer>()
                                  .Ret<Buffer>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<float>("scale")
                                  .Attr<float>("soft_cap")
                                  .Attr<int64_t>("window"));

}  // namespace abele::attention

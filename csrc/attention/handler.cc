// XLA's entry point for attention over a cache: checks the buffers and walks their batch axes.
//
//   queries (T, H, D), slopes (H,) or (0,), and the operands of paged.h  ->  output (T, H, D)

#include <algorithm>

#include "attention/attend.h"
#include "attention/paged.h"
#include "export.h"
#include "ffi/errors.h"

namespace abele::attention {
namespace {

constexpr const char* kName = "attention";

// A multiplication here takes as long as this many of a one-row product with 4-bit weights.
constexpr double kMultiplicationCost = 2;

struct Call {
  ffi::AnyBuffer queries, slopes, output;
  Paged paged;
  Scoring scoring;
  int64_t most_streamed;
};

bool types_agree(const Call& call) {
  return call.queries.element_type() == ffi::F32 && call.output.element_type() == ffi::F32 &&
         call.slopes.element_type() == ffi::F32 && call.paged.types_agree();
}

bool shapes_agree(const Call& call, const Batch& batch) {
  if (!batch.fits(call.output, 3) || !batch.fits(call.queries, 3) || !batch.fits(call.slopes, 1) ||
      !call.paged.shapes_agree(batch, batch.size(call.queries, 0))) {
    return false;
  }
  const int64_t heads = batch.size(call.queries, 1), depth = batch.size(call.queries, 2);
  return call.queries.dimensions().last(3) == call.output.dimensions().last(3) &&
         depth == call.paged.depth() && depth <= kMaxDepth && heads % call.paged.heads() == 0 &&
         (batch.size(call.slopes, 0) == heads || batch.size(call.slopes, 0) == 0);
}

// One for each run of tokens that follow one another in a sequence. Padding gets its zeros here.
std::vector<Problem> problems_at(const Call& call, const Batch& batch, int64_t index) {
  const int32_t* slots = batch.slice<int32_t>(call.paged.slots, index);
  const int32_t* positions = batch.slice<int32_t>(call.paged.positions, index);
  const Cache cache = call.paged.cache(batch, index);
  const int64_t heads = batch.size(call.queries, 1), width = heads * cache.depth;
  Scoring scoring = call.scoring;
  if (call.slopes.element_count()) scoring.slopes = batch.slice<float>(call.slopes, index);
  const float* queries = batch.slice<float>(call.queries, index);
  float* output = batch.slice<float>(call.output, index);

  std::vector<Problem> problems;
  for (int64_t token = 0; token < batch.size(call.queries, 0); ++token, queries += width, output += width) {
    if (slots[token] < 0) {
      std::fill_n(output, width, 0.0f);
    } else if (token > 0 && slots[token] == slots[token - 1] &&
               positions[token] == positions[token - 1] + 1) {
      ++problems.back().tokens;
    } else {
      problems.push_back({cache, scoring, call.paged.pages_of(batch, index, slots[token]), queries, output,
                          heads / cache.heads, 1, positions[token]});
    }
  }
  return problems;
}

ffi::Error attend_batch(const Call& call, const Batch& batch, Isa isa, const Workers& workers) {
  std::vector<std::vector<Problem>> members;
  double pairs = 0;
  for (int64_t index = 0; index < batch.count(); ++index) {
    if (const std::string fault = call.paged.fault(batch, index); !fault.empty()) return refuse(kName, fault);
    for (const Problem& problem : members.emplace_back(problems_at(call, batch, index))) {
      const Range middle = visible_to(problem, problem.tokens / 2);
      pairs += problem.tokens * (middle.end - middle.begin);
    }
  }
  if (call.output.element_count() == 0) return ffi::Error::Success();
  const double per_pair = 2.0 * batch.size(call.queries, 1) * batch.size(call.queries, 2);
  return batch.for_each(
      workers, kMultiplicationCost * per_pair * pairs / batch.count(),
      [&](int64_t index, const Workers& own) { attend(members[index], call.most_streamed, isa, own); });
}

ffi::Error handle(ffi::ThreadPool pool, ffi::AnyBuffer queries, ffi::AnyBuffer slopes, ffi::AnyBuffer keys,
                  ffi::AnyBuffer values, ffi::AnyBuffer scales, ffi::AnyBuffer table, ffi::AnyBuffer slots,
                  ffi::AnyBuffer positions, ffi::AnyBuffer layer, ffi::Result<ffi::AnyBuffer> output,
                  std::string_view kernel, float scale, float soft_cap, int64_t window, int64_t most_streamed,
                  bool may_round) {
  const Call call = {queries,
                     slopes,
                     *output,
                     {keys, values, scales, table, slots, positions, layer},
                     {scale, soft_cap, nullptr, window, may_round},
                     most_streamed};
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) return refuse(kName, cannot_run(kernel));
  if (window < 1) return refuse(kName, "the window must be at least 1");
  if (!types_agree(call)) {
    return refuse(kName,
                  "keys and values must be float32, float16 or int8, indices int32, and the rest float32");
  }
  const Batch batch(*output, std::max<size_t>(output->dimensions().size(), 3) - 3);
  if (!shapes_agree(call, batch)) {
    return refuse(kName, misfit({{"queries", queries},
                                 {"slopes", slopes},
                                 {"keys", keys},
                                 {"values", values},
                                 {"scales", scales},
                                 {"table", table},
                                 {"slots", slots},
                                 {"positions", positions},
                                 {"layer", layer},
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
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<float>("scale")
                                  .Attr<float>("soft_cap")
                                  .Attr<int64_t>("window")
                                  .Attr<int64_t>("most_streamed")
                                  .Attr<bool>("may_round"));

}  // namespace abele::attention

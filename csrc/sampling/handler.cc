// XLA's entry point for drawing a token from each row of logits. abele_kernels/_sampling.py defines it.
//
// Nothing is sorted. If the winner of a race lies outside top-p, the race is run again among the tokens that
// are likelier than it. The noise stays the same, so the first to lie inside is the winner among those inside.
//
//   logits, bias and counts (R, V), options (R, 8), seeds (R, 2), positions (R,), recent (R, N)  ->  tokens (R,)

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "export.h"
#include "ffi/batch.h"
#include "ffi/errors.h"
#include "isa.h"
#include "sampling/routines.h"
#include "scratch.h"

namespace abele::sampling {
namespace {

constexpr const char* kName = "sample_tokens";
constexpr int32_t kNotFinite = -1, kNoneAllowed = -2;
// A logit takes as long as this many multiplications of a product with 4-bit weights.
constexpr double kLogitCost = 16;

struct Options {
  float temperature, top_k, top_p, min_p, repetition, presence, frequency, is_adjusted;
};

struct Draw {
  const float *logits, *bias;
  const int32_t *counts, *recent;
  int64_t vocabulary, recent_count;
  Options options;
  Key key;
};

float penalised(float logit, int32_t count, const Options& options) {
  if (count == 0) return logit;
  logit = logit > 0 ? logit / options.repetition : logit * options.repetition;
  return count < 0 ? logit : logit - options.presence - options.frequency * count;
}

void adjust(const Draw& draw, float* __restrict logits) {
  for (int64_t token = 0; token < draw.vocabulary; ++token) logits[token] += draw.bias[token];
  for (int64_t token = 0; token < draw.vocabulary; ++token) {
    if (draw.counts[token]) logits[token] = penalised(logits[token], draw.counts[token], draw.options);
  }
  const int32_t* end = draw.recent + draw.recent_count;
  for (const int32_t* token = draw.recent; token < end; ++token) {
    if (*token < 0 || *token >= draw.vocabulary) continue;
    const int32_t count = std::max(draw.counts[*token], 0) + std::count(draw.recent, end, *token);
    logits[*token] = penalised(draw.logits[*token] + draw.bias[*token], count, draw.options);
  }
}

// The float under `logit`, short of the subnormals that XLA's threads read as zero.
float just_below(float logit) { return std::min(std::nextafter(logit, -INFINITY), logit - 0x1p-120f); }

float top_k_floor(const Row& row, float top_k) {
  if (!(top_k >= 1 && top_k < row.size)) return -INFINITY;
  std::vector<float> top(static_cast<size_t>(top_k));
  std::partial_sort_copy(row.logits, row.logits + row.size, top.begin(), top.end(), std::greater());
  return just_below(top.back());
}

int32_t sample(const Draw& draw, const Routines& routines) {
  const Options& options = draw.options;
  const int64_t size = divide_up(draw.vocabulary, kPadding) * kPadding;
  const Scratch scratch(2 * size * sizeof(float));
  float* logits = scratch.as<float>();
  std::fill(std::copy_n(draw.logits, draw.vocabulary, logits), logits + size, -INFINITY);
  const Row row = {logits, logits + size, size};

  float peak = routines.peak(row);
  if (!std::isfinite(peak)) return kNotFinite;
  if (options.is_adjusted) {
    adjust(draw, logits);
    peak = routines.peak(row);
    if (!std::isfinite(peak)) return peak < 0 ? kNoneAllowed : kNotFinite;
  }
  const int32_t likeliest = routines.find(row, peak);
  if (!(options.temperature > 0)) return likeliest;

  routines.weigh(row, peak, 1.4426950408889634f / options.temperature);
  float floor = top_k_floor(row, options.top_k);
  const float nucleus = options.top_p < 1 ? options.top_p * routines.mass(row, floor) : 0;
  floor = std::max(floor, just_below(peak + options.temperature * std::log(options.min_p)));
  while (true) {
    const int32_t winner = routines.race(row, floor, draw.key, likeliest);
    floor = logits[winner];
    if (!(options.top_p < 1) || floor == peak || routines.mass(row, floor) < nucleus) return winner;
  }
}

ffi::Error handle(ffi::ThreadPool pool, ffi::AnyBuffer logits, ffi::AnyBuffer options, ffi::AnyBuffer seeds,
                  ffi::AnyBuffer positions, ffi::AnyBuffer bias, ffi::AnyBuffer counts, ffi::AnyBuffer recent,
                  ffi::Result<ffi::AnyBuffer> tokens, std::string_view kernel) {
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) return refuse(kName, cannot_run(kernel));
  // Rows are one more batch axis.
  const Batch rows(*tokens, tokens->dimensions().size());
  const auto has = [&](const ffi::AnyBuffer& buffer, ffi::DataType type, size_t rank, int64_t size = -1) {
    return buffer.element_type() == type && rows.fits(buffer, rank) && (size < 0 || rows.size(buffer, 0) == size);
  };
  if (!(has(*tokens, ffi::S32, 0) && has(logits, ffi::F32, 1) && has(options, ffi::F32, 1, 8) &&
        has(seeds, ffi::U32, 1, 2) && has(positions, ffi::S32, 0) && has(recent, ffi::S32, 1) &&
        has(bias, ffi::F32, 1, rows.size(logits, 0)) && has(counts, ffi::S32, 1, rows.size(logits, 0)))) {
    return refuse(kName, "an operand has the wrong type or shape");
  }
  const int64_t vocabulary = rows.size(logits, 0);
  Workers(pool).enough_for(kLogitCost * logits.element_count()).for_each(rows.count(), [&](int64_t row) {
    const int32_t position = *rows.slice<int32_t>(positions, row);
    const uint32_t* seed = rows.slice<uint32_t>(seeds, row);
    const uint32_t first = mixed(mixed(mixed<uint32_t>(position) + seed[0]) + seed[1]);
    const Draw draw = {rows.slice<float>(logits, row),
                       rows.slice<float>(bias, row),
                       rows.slice<int32_t>(counts, row),
                       rows.slice<int32_t>(recent, row),
                       vocabulary,
                       rows.size(recent, 0),
                       *rows.slice<Options>(options, row),
                       {first, mixed(mixed(first + seed[0]) + position)}};
    *rows.slice<int32_t>(*tokens, row) = position < 0 ? 0 : sample(draw, routines_of<Routines>(*isa));
  });
  return ffi::Error::Success();
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_sample_tokens(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_sample_tokens, handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("kernel"));

}  // namespace abele::sampling

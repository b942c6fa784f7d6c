// XLA's entry point for convolution: checks the buffers and walks their batch axes.
//
//   x (N, C, *spatial), weight (M, C / groups, *kernel), y (N, M, *positions)
//
// The attribute `result` names one of the three, and the operands are the others: (x, weight) for "y",
// (y, weight) for "x" and (x, y) for "weight". The last two are the gradients, given that of y.

#include <algorithm>

#include "conv/problem.h"
#include "export.h"
#include "ffi/batch.h"
#include "ffi/errors.h"
#include "isa.h"
#include "pages.h"

namespace abele::conv {
namespace {

constexpr const char* kName = "convolution";
// Keeps the arithmetic on positions far from overflow.
constexpr int64_t kLargestSetting = 1 << 24;
// A multiplication here takes a fraction of the time of one in a one-row product with 4-bit weights, and
// copying an element as long as several.
constexpr double kMultiplicationCost = 0.25, kElementCost = 2;

using Settings = ffi::Span<const int64_t>;

struct Call {
  ffi::AnyBuffer x, weight, y;
  Settings stride, dilation, before;
  int64_t groups;
};

bool settings_are_valid(const Call& call) {
  const size_t axes = call.stride.size();
  const auto from = [axes](int64_t least, Settings values) {
    return values.size() == axes && std::all_of(values.begin(), values.end(), [least](int64_t value) {
             return value >= least && value <= kLargestSetting;
           });
  };
  return axes >= 1 && axes < kAxes && call.groups >= 1 && from(1, call.stride) && from(1, call.dilation) &&
         from(-kLargestSetting, call.before);
}

bool shapes_agree(const Call& call, const Batch& batch, size_t rank) {
  for (const ffi::AnyBuffer& buffer : {call.x, call.weight, call.y}) {
    if (!batch.fits(buffer, rank)) return false;
    for (size_t axis = 0; axis < rank; ++axis) {
      if (batch.size(buffer, axis) == 0) return false;
    }
  }
  const int64_t inputs = batch.size(call.x, 1), outputs = batch.size(call.y, 1);
  return batch.size(call.x, 0) == batch.size(call.y, 0) && batch.size(call.weight, 0) == outputs &&
         outputs % call.groups == 0 && inputs % call.groups == 0 &&
         batch.size(call.weight, 1) == inputs / call.groups;
}

Problem describe(const Call& call, const Batch& batch) {
  const Index ones = {1, 1, 1, 1}, images = {batch.size(call.x, 0), 1, 1, 1};
  Problem problem = {call.groups,
                     {batch.size(call.x, 1) / call.groups, images},
                     {batch.size(call.y, 1) / call.groups, images},
                     ones,
                     ones,
                     ones,
                     {},
                     call.x.element_type() == ffi::F16};
  for (size_t given = 0, axis = kAxes - call.stride.size(); axis < kAxes; ++given, ++axis) {
    problem.x.extents[axis] = batch.size(call.x, 2 + given);
    problem.y.extents[axis] = batch.size(call.y, 2 + given);
    problem.kernel[axis] = batch.size(call.weight, 2 + given);
    problem.stride[axis] = call.stride[given];
    problem.dilation[axis] = call.dilation[given];
    problem.before[axis] = call.before[given];
  }
  return problem;
}

double cost(const Problem& problem) {
  const double positions = product(problem.y.extents);
  const double elements = problem.x.channels * product(problem.x.extents) + problem.y.channels * positions;
  return kMultiplicationCost * positions * problem.weight_count() + kElementCost * problem.groups * elements;
}

ffi::Error handle(ffi::ThreadPool pool, ffi::AnyBuffer first, ffi::AnyBuffer second,
                  ffi::Result<ffi::AnyBuffer> output, std::string_view kernel, std::string_view result,
                  Settings stride, Settings dilation, Settings before, int64_t groups) {
  const std::optional<Isa> isa = find_supported_isa(kernel);
  if (!isa) return refuse(kName, cannot_run(kernel));
  const bool of_x = result == "x", of_weight = result == "weight";
  if (!of_x && !of_weight && result != "y") return refuse(kName, "the result must be x, weight or y");
  const Call call = {of_x ? *output : first,
                     of_weight ? *output : second,
                     of_x        ? first
                     : of_weight ? second
                                 : *output,
                     stride,
                     dilation,
                     before,
                     groups};
  const ffi::DataType type = output->element_type();
  if ((type != ffi::F32 && type != ffi::F16) || first.element_type() != type ||
      second.element_type() != type) {
    return refuse(kName, "the operands and the result must be float32, or all float16");
  }
  if (!settings_are_valid(call)) {
    return refuse(kName,
                  "it takes a positive number of groups, and for each of 1 to 3 axes a positive stride "
                  "and dilation and a padding, of at most " +
                      std::to_string(kLargestSetting));
  }
  const size_t rank = 2 + stride.size();
  const Batch batch(*output, std::max(output->dimensions().size(), rank) - rank);
  if (!shapes_agree(call, batch, rank)) {
    return refuse(kName, misfit({{"x", call.x}, {"weight", call.weight}, {"y", call.y}}));
  }

  prefer_huge_pages(output->untyped_data(), output->size_bytes());
  const Problem problem = describe(call, batch);
  const auto compute = of_x ? data_gradient : of_weight ? weight_gradient : convolve;
  return batch.for_each(Workers(pool), cost(problem), [&](int64_t index, const Workers& workers) {
    compute(problem, batch.slice<char>(first, index), batch.slice<char>(second, index),
            batch.slice<char>(*output, index), float_routines_of<Routines>(*isa), workers);
  });
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_convolution(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_convolution, handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<std::string_view>("result")
                                  .Attr<Settings>("stride")
                                  .Attr<Settings>("dilation")
                                  .Attr<Settings>("before")
                                  .Attr<int64_t>("groups"));

}  // namespace abele::conv

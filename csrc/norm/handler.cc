// XLA's entry point for RMSNorm. XLA's own takes four passes, and sums in an order that depends on the number
// of rows. Here a row's result is the same, bit for bit, whatever rows are beside it.
//
//   x (..., D), weight (D,) with an axis of size 1 for each other of x  ->  y (..., D)

#include <cmath>

#include "export.h"
#include "ffi/batch.h"
#include "ffi/errors.h"

namespace abele::norm {
namespace {

// A number takes as long as this many multiplications of a product with 4-bit weights.
constexpr double kNumberCost = 4;
// Separate sums, which the compiler can keep in vectors.
constexpr int kSums = 32;

void normalise(const float* x, const float* weight, int64_t size, float epsilon, float* __restrict y) {
  float sums[kSums] = {}, total = 0;
  int64_t i = 0;
  for (; i + kSums <= size; i += kSums) {
    for (int lane = 0; lane < kSums; ++lane) sums[lane] += x[i + lane] * x[i + lane];
  }
  for (; i < size; ++i) total += x[i] * x[i];
  for (const float sum : sums) total += sum;
  const float factor = 1 / std::sqrt(total / size + epsilon);
  for (i = 0; i < size; ++i) y[i] = x[i] * factor * weight[i];
}

ffi::Error handle(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer weight, ffi::Result<ffi::AnyBuffer> y,
                  std::string_view /*kernel*/, float epsilon) {
  if (y->element_count() == 0) return ffi::Error::Success();
  const Batch rows(*y, y->dimensions().size() - (y->dimensions().size() > 0));
  for (const ffi::AnyBuffer& buffer : {*y, x, weight}) {
    if (buffer.element_type() != ffi::F32 || !rows.fits(buffer, 1) || rows.size(buffer, 0) != rows.size(*y, 0))
      return refuse("rms_norm", "an operand has the wrong type or shape");
  }
  const Workers workers = Workers(pool).enough_for(kNumberCost * y->element_count());
  const Split parts(rows.count(), 1, workers.count());
  workers.for_each(parts.count(), [&](int64_t part) {
    for (int64_t row = parts[part].begin; row < parts[part].end; ++row) {
      normalise(rows.slice<float>(x, row), rows.slice<float>(weight, row), rows.size(x, 0), epsilon,
                rows.slice<float>(*y, row));
    }
  });
  return ffi::Error::Success();
}

}  // namespace

ABELE_EXPORT XLA_FFI_Error* abele_rms_norm(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(abele_rms_norm, handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<float>("epsilon"));

}  // namespace abele::norm

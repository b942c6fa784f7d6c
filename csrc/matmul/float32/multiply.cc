// Choosing the routine for a product in float32, and sharing it between threads.

#include "matmul/multiply.h"

#include <cmath>

#include "matmul/float32/routines.h"
#include "scratch.h"

namespace abele::matmul::float32 {
namespace {

// Up to these numbers of rows, multiplying straight from the codes is cheaper than decompressing them.
constexpr int64_t kMaxDotRows = 12;
constexpr int64_t kMaxAxpyRows = 4;
constexpr int64_t kMaxInt8DotRows = 4;

// Splitting the rows makes each task decompress the same weights, so it must have enough of them.
constexpr int64_t kMinRowsPerTask = 96;

void multiply_by_dot(const Product& product, const Routines& routines, const Workers& workers) {
  const int64_t chunks = product.rows * divide_up(product.depth, kCodesPerLane * routines.lanes);
  const Scratch prepared(chunks * (kCodesPerLane + 1) * routines.lanes * sizeof(float));
  routines.prepare_dot(product, prepared.as<float>());

  const Split columns(product.width, kDotAlignment, workers.tasks());
  workers.for_each(columns.count(),
                   [&](int64_t task) { routines.dot(product, prepared.as<float>(), columns[task]); });
}

void multiply_by_axpy(const Product& product, const Routines& routines, const Workers& workers) {
  // One task a worker: narrower strips would waste most of each cache line of scales.
  const Split columns(product.width, kCodesPerLane * routines.lanes, workers.count());
  workers.for_each(columns.count(), [&](int64_t task) { routines.axpy(product, columns[task]); });
}

void multiply_by_int8_dot(const Product& product, const Routines& routines, const Workers& workers) {
  const Split columns(product.width, kDotAlignment, workers.tasks());
  workers.for_each(columns.count(), [&](int64_t task) { routines.int8_dot(product, columns[task]); });
}

void multiply_by_blocks(const Product& product, const Routines& routines, const Workers& workers) {
  // Untransposed, narrow strips would cut the stored rows into runs too short to read quickly.
  const Split columns = product.transposed ? Split(product.width, kTransposedAlignment, workers.tasks())
                                           : Split(product.width, kBlockWidth, workers.count());
  const Split rows(product.rows, kRowAlignment,
                   smaller(divide_up(workers.tasks(), columns.count()), product.rows / kMinRowsPerTask));
  workers.for_each(rows.count() * columns.count(), [&](int64_t task) {
    routines.blocked(product, rows[task / columns.count()], columns[task % columns.count()]);
  });
}

using Method = void (*)(const Product&, const Routines&, const Workers&);

// The way to multiply straight from the codes, or null if none suits.
Method streaming_method(const Product& product, const Routines& routines) {
  const int64_t group_size = product.weights.group_size;
  if (group_size < kMinStreamedGroupSize) return nullptr;
  if (product.weights.bits == 8) {
    return group_size % routines.lanes == 0 && product.rows <= kMaxInt8DotRows ? multiply_by_int8_dot
                                                                               : nullptr;
  }
  if (group_size % kCodesPerLane != 0) return nullptr;
  if (product.transposed) return product.rows <= kMaxDotRows ? multiply_by_dot : nullptr;
  return product.rows <= kMaxAxpyRows ? multiply_by_axpy : nullptr;
}

bool all_finite(const float* values, int64_t count) {
  int not_finite = 0;  // No early exit, so that the loop is vectorised.
  for (int64_t i = 0; i < count; ++i) not_finite |= !std::isfinite(values[i]);
  return not_finite == 0;
}

}  // namespace

void multiply(const Product& product, Isa isa, const Workers& workers) {
  const Routines& routines = float_routines_of<Routines>(isa);
  if (const Method stream = streaming_method(product, routines)) {
    stream(product, routines, workers);
    // With scale and bias factored out, an infinite input can give NaN where the definition gives
    // infinity, and a huge one can overflow early. Neither leaves a finite result.
    if (all_finite(product.y, product.rows * product.width)) return;
  }
  multiply_by_blocks(product, routines, workers);
}

}  // namespace abele::matmul::float32

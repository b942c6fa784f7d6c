// Choosing the routine for a product with rounded activations, and sharing it between threads.

#include "matmul/multiply.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "matmul/rounded/routines.h"
#include "scratch.h"

namespace abele::matmul::rounded {
namespace {

// Up to this number of rows, multiplying straight from the codes is cheaper than unpacking them.
constexpr int64_t kMaxDotRows = 2;

// Rows go through in passes whose rounded values stay near the processor. Each reads all the weights.
constexpr int64_t kMaxRowsPerPass = 128;

// With few rows, an untransposed product waits for memory, which is quickest to read in whole stored rows.
// So threads share out slices of about this many, whose results are then added.
constexpr int64_t kMaxSlicedRows = 8;
constexpr int64_t kSliceDepth = 1024;

// Rounding an activation takes as long as this many multiplications.
constexpr double kRoundingCost = 16;

void multiply_by_dot(const Product& product, const Routines& routines, const Workers& workers) {
  const int64_t bytes = routines.row_bytes(product);
  const Scratch rounded(product.rows * bytes);
  for (int64_t row = 0; row < product.rows; ++row)
    routines.round_row(product, row, rounded.as<char>() + row * bytes);

  const Split columns(product.width, kDotAlignment, workers.tasks());
  workers.for_each(columns.count(),
                   [&](int64_t task) { routines.dot(product, rounded.as<char>(), columns[task]); });
}

void multiply_by_blocks(const Product& product, const Routines& routines, const Workers& workers) {
  const int64_t bytes = routines.rows_bytes(product), vectors = divide_up(product.rows, routines.lanes);
  const Scratch rounded(vectors * bytes);
  workers.enough_for(kRoundingCost * product.rows * product.depth).for_each(vectors, [&](int64_t task) {
    routines.round_rows(product, task * routines.lanes, rounded.as<char>() + task * bytes);
  });

  const Split columns(product.width, kBlockedAlignment, workers.tasks());
  workers.for_each(columns.count(),
                   [&](int64_t task) { routines.blocked(product, rounded.as<char>(), columns[task]); });
}

Product some_rows(Product product, Range rows) {
  product.x += rows.begin * product.depth;
  product.y += rows.begin * product.width;
  product.rows = rows.end - rows.begin;
  return product;
}

void multiply_transposed(const Product& product, const Routines& routines, const Workers& workers) {
  const bool by_dot = product.weights.bits == 8 || product.rows <= kMaxDotRows;
  const Split passes(product.rows, routines.lanes, divide_up(product.rows, kMaxRowsPerPass));
  for (int64_t pass = 0; pass < passes.count(); ++pass) {
    (by_dot ? multiply_by_dot : multiply_by_blocks)(some_rows(product, passes[pass]), routines, workers);
  }
}

// As few strips as share out evenly: narrow ones waste lanes when rounding, and parts of cache lines.
Split strips(const Product& product, int64_t tasks_per_strip, const Workers& workers) {
  const int64_t count = workers.count() / std::gcd(tasks_per_strip, workers.count());
  return {product.width, product.weights.group_size, tasks_per_strip >= workers.tasks() ? 1 : count};
}

void multiply_by_slices(const Product& product, const Routines& routines, const Workers& workers) {
  const Split slices(product.depth, kBandRows, product.depth / kSliceDepth);
  const Split columns = strips(product, slices.count(), workers);
  const int64_t outputs = product.rows * product.width;
  const Scratch scratch((slices.count() - 1) * outputs * sizeof(float));
  const auto result_of = [&](int64_t slice) {
    return slice == 0 ? product.y : scratch.as<float>() + (slice - 1) * outputs;
  };
  const auto routine = product.rows == 1 ? routines.streamed : routines.untransposed;
  workers.for_each(slices.count() * columns.count(), [&](int64_t task) {
    Product part = product;
    part.y = result_of(task / columns.count());
    routine(part, slices[task / columns.count()], columns[task % columns.count()]);
  });
  for (int64_t slice = 1; slice < slices.count(); ++slice) {
    std::transform(product.y, product.y + outputs, result_of(slice), product.y, std::plus());
  }
}

void multiply_untransposed(const Product& product, const Routines& routines, const Workers& workers) {
  if (product.rows <= kMaxSlicedRows) return multiply_by_slices(product, routines, workers);
  const int64_t passes = divide_up(product.rows, kMaxUntransposedRows);
  const Split columns = strips(product, passes, workers);
  workers.for_each(columns.count() * passes, [&](int64_t task) {
    const int64_t row = task % passes * kMaxUntransposedRows;
    const Range rows = {row, smaller(row + kMaxUntransposedRows, product.rows)};
    routines.untransposed(some_rows(product, rows), {0, product.depth}, columns[task / passes]);
  });
}

}  // namespace

void multiply(const Product& product, Isa isa, const Workers& workers) {
  const int64_t group_size = product.weights.group_size;
  if (group_size % kSpan != 0 || group_size > kMaxGroupSize) return float32::multiply(product, isa, workers);
  (product.transposed ? multiply_transposed : multiply_untransposed)(product, routines_of<Routines>(isa),
                                                                     workers);

  // A row with an infinity or NaN cannot be rounded, which shows in every entry of its result.
  const auto is_spoilt = [&](int64_t row) {
    const float* y = product.y + row * product.width;
    return std::none_of(y, y + product.width, [](float value) { return std::isfinite(value); });
  };
  for (int64_t row = 0, end; row < product.rows; row = end + 1) {
    for (end = row; end < product.rows && is_spoilt(end);) ++end;
    if (end > row) float32::multiply(some_rows(product, {row, end}), isa, workers);
  }
}

}  // namespace abele::matmul::rounded

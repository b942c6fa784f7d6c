// The routines of one instruction set for products whose activations are rounded to int8.
#pragma once

#include "matmul/product.h"

namespace abele::matmul::rounded {

// Groups are multiples of the first, up to the second. In a longer one, one large activation would cost
// too many others their precision.
constexpr int kSpan = 32;
constexpr int kMaxGroupSize = 256;

// Ranges of columns start at multiples of these.
constexpr int64_t kDotAlignment = 4;
constexpr int64_t kBlockedAlignment = 32;

// Untransposed, this many stored rows are rounded together, for at most so many rows of x at once.
constexpr int kBandRows = 64;
constexpr int64_t kMaxUntransposedRows = 64;

// The products write the given columns of y, and nothing else. A row of x that is not finite gives a row
// of y with no finite entry.
struct Routines {
  int lanes;

  // Transposed, a row at a time. `round_row` fills `row_bytes` of its own for each row of x.
  int64_t (*row_bytes)(const Product&);
  void (*round_row)(const Product&, int64_t row, char* rounded);
  void (*dot)(const Product&, const char* rounded, Range columns);

  // Transposed, for 4 bits. `round_rows` fills `rows_bytes` for the `lanes` rows from `row`.
  int64_t (*rows_bytes)(const Product&);
  void (*round_rows)(const Product&, int64_t row, char* rounded);
  void (*blocked)(const Product&, const char* rounded, Range columns);

  // Untransposed, for one row and for several. These sum over `depth` only, which starts at a multiple of
  // kBandRows. `columns` are whole groups.
  void (*streamed)(const Product&, Range depth, Range columns);
  void (*untransposed)(const Product&, Range depth, Range columns);
};

}  // namespace abele::matmul::rounded

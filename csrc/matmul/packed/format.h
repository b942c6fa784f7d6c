#pragma once

#include <optional>

#include "matmul/packed/matrix.h"

namespace abele::matmul::packed {

// The matrix, without its address, that some numbers describe, if they describe one. They are the rows,
// the columns, and then the fields of Python's `Grid`: bits, group size, kind of offsets, type of floats,
// scale bits, block size, and the table if there is one.
std::optional<Matrix> describe(const int64_t* numbers, int64_t count);

}  // namespace abele::matmul::packed

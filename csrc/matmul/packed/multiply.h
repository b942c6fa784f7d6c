#pragma once

#include "isa.h"
#include "matmul/packed/pass.h"
#include "parallel.h"

namespace abele::matmul::packed {

// The result is the same, bit for bit, for any number of workers.
void multiply(const Product& product, Isa isa, const Workers& workers);

// y (count, columns) is these rows of the matrix. An index that is out of range gives zeros.
void gather(const Matrix& matrix, const int32_t* indices, int64_t count, float* y, Isa isa,
            const Workers& workers);

}  // namespace abele::matmul::packed

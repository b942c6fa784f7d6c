// The two ways to compute a product. Each gives the same result, bit for bit, for any number of workers.
#pragma once

#include "isa.h"
#include "matmul/product.h"
#include "parallel.h"

namespace abele::matmul {

namespace float32 {

void multiply(const Product& product, Isa isa, const Workers& workers);

}  // namespace float32

namespace rounded {

// Rounds the activations to int8 if the group size suits that, and is `float32::multiply` otherwise.
void multiply(const Product& product, Isa isa, const Workers& workers);

}  // namespace rounded

}  // namespace abele::matmul

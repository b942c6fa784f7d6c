// Choosing the routine for a product, and sharing it between threads.
#pragma once

#include "int4_matmul/product.h"
#include "isa.h"
#include "parallel.h"

namespace abele::int4 {

// Computes the product. The result is the same, bit for bit, for any number of workers.
void multiply(const Product& product, Isa isa, const Workers& workers);

// How many threads `count` products of this size can keep busy for longer than it takes to wake them.
int64_t useful_workers(const Product& product, int64_t count);

}  // namespace abele::int4

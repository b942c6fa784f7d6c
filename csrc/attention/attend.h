#pragma once

#include <vector>

#include "attention/routines.h"
#include "isa.h"
#include "parallel.h"

namespace abele::attention {

// Computes the outputs. Each is the same, bit for bit, for any number of workers and any other problems.
// A problem of more than `most_streamed` tokens is cut into tiles.
void attend(const std::vector<Problem>& problems, int64_t most_streamed, Isa isa, const Workers& workers);

}  // namespace abele::attention

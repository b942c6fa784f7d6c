#pragma once

#include <vector>

#include "attention/routines.h"
#include "isa.h"
#include "parallel.h"

namespace abele::attention {

// Computes the outputs. Each is the same, bit for bit, for any number of workers and any other problems.
void attend(const std::vector<Problem>& problems, Isa isa, const Workers& workers);

}  // namespace abele::attention

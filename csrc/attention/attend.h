#pragma once

#include "attention/routines.h"
#include "isa.h"
#include "parallel.h"

namespace abele::attention {

// Computes the output. The result is the same, bit for bit, for any number of workers.
void attend(const Problem& problem, Isa isa, const Workers& workers);

}  // namespace abele::attention

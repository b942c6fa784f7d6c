// Which instruction sets this build and this processor have in common.
#pragma once

#include <optional>
#include <string_view>

namespace abele {

enum class Isa { kAvx512, kAvx2, kPortable };

// The instruction set called `name`, if it can run here.
std::optional<Isa> find_supported_isa(std::string_view name);

}  // namespace abele

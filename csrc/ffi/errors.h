// How handlers refuse a call.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "xla/ffi/api/ffi.h"

namespace abele {

inline xla::ffi::Error refuse(std::string_view handler, const std::string& reason) {
  return xla::ffi::Error::InvalidArgument(std::string(handler) + ": " + reason);
}

inline std::string cannot_run(std::string_view kernel) {
  return "the program was compiled for the '" + std::string(kernel) + "' kernel, which cannot run here";
}

inline std::string misfit(std::initializer_list<std::pair<const char*, xla::ffi::AnyBuffer>> buffers) {
  std::string shapes;
  for (const auto& [name, buffer] : buffers) {
    std::string sizes;
    for (const int64_t size : buffer.dimensions())
      sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
    shapes += (shapes.empty() ? "" : ", ") + std::string(name) + " (" + sizes + ")";
  }
  return "the shapes do not fit together: " + shapes;
}

}  // namespace abele

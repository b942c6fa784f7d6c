#pragma once

// Marks a function that Python looks up with ctypes. Every other symbol is hidden.
#define ABELE_EXPORT extern "C" __attribute__((visibility("default")))

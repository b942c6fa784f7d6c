#include <stddef.h>
#include <stdint.h>

// The result keeps the compiler from dropping the reads.
uint64_t read_words(const uint64_t* words, size_t count) {
  uint64_t mixed = 0;
  for (size_t i = 0; i < count; ++i) mixed ^= words[i];
  return mixed;
}

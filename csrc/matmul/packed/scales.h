// Reading the scales and offsets of a tile as floats, one line for each run. This is the only code that
// knows how they are stored, so the products need no variant for each way.
#pragma once

#include "matmul/packed/routines.h"
#include "simd/vector.h"

namespace abele::matmul::packed {
namespace {

template <class V>
class Scales {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Bits = typename V::Bits;
  static constexpr int kVectors = kTileRows / V::kLanes;

 public:
  static void read(const Matrix& matrix, const char* tile, Range runs, Panel& panel, int half) {
    // The second run of the last step may have no group. It meets zeros, so any finite scale will do.
    const int64_t last = divide_up(matrix.columns, 16) - runs.begin;
    float *scales = panel.scales[0] + half * kTileRows, *offsets = panel.offsets[0] + half * kTileRows;
    if (matrix.run_columns == 16 && runs.begin + last < runs.end) {
      --runs.end;
      __builtin_memset(scales + last * kStripWidth, 0, kTileRows * sizeof(float));
      __builtin_memset(offsets + last * kStripWidth, 0, kTileRows * sizeof(float));
    }
    read_field(matrix, matrix.scales, tile, runs, scales);
    if (matrix.offset_kind == Offsets::kAdded) {
      read_field(matrix, matrix.offsets, tile, runs, offsets);
    } else if (matrix.offset_kind == Offsets::kZeroPoint) {
      const Integers zero_points(matrix.offsets, tile);
      fill(matrix, runs, offsets, [&](int64_t group, int v, const float* line) {
        return -zero_points(group, v) * load<Floats>(scales + (line - offsets));
      });
    }
  }

 private:
  // The 16 integers of a group are a string of bits. Each lane takes the two bytes that hold its own.
  class Integers {
   public:
    ABELE_INLINE Integers(const Field& field, const char* tile)
        : start_(tile + field.start),
          bytes_(2 * field.bits),
          mask_((1 << field.bits) - 1),
          lowest_(field.lowest) {
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Bits place = Bits(lane_numbers<V>() + v * V::kLanes) * field.bits, byte = place >> 3;
        pairs_[v] = byte | ((byte + 1) & 15) << 8;
        shifts_[v] = place & 7;
      }
    }

    ABELE_INLINE Floats operator()(int64_t group, int v) const {
      // The codes follow, so 16 bytes can always be read.
      const Bits pairs = V::look_up(V::load_repeated(start_ + group * bytes_), pairs_[v]);
      return to_floats<V>(Ints((pairs >> shifts_[v]) & mask_) + lowest_);
    }

   private:
    const char* start_;
    int64_t bytes_;
    uint32_t mask_;
    int32_t lowest_;
    Bits pairs_[kVectors], shifts_[kVectors];
  };

  template <class Body>
  static ABELE_INLINE void with_floats(FloatType type, const char* start, const Body& body) {
    const auto at = [start](int64_t index, int v, int bytes) {
      return reinterpret_cast<const uint16_t*>(start + (index * kTileRows + v * V::kLanes) * bytes);
    };
    if (type == FloatType::kFloat16) {
      body([&](int64_t index, int v, const float*) { return V::load_halves(at(index, v, 2)); });
    } else if (type == FloatType::kBfloat16) {
      body([&](int64_t index, int v, const float*) { return V::load_bfloat16s(at(index, v, 2)); });
    } else {
      body([&](int64_t index, int v, const float*) { return load<Floats>(at(index, v, 4)); });
    }
  }

  template <class Value>
  static ABELE_INLINE void fill(const Matrix& matrix, Range runs, float* line, const Value& value) {
    const auto write = [&](int64_t group) __attribute__((always_inline)) {
      ABELE_UNROLL
      for (int v = 0; v < kVectors; ++v) store(line + v * V::kLanes, value(group, v, line + v * V::kLanes));
      line += kStripWidth;
    };
    const uint32_t each = matrix.runs_per_group;
    if (each == 1) {
      for (int64_t run = runs.begin; run < runs.end; ++run) write(run);
      return;
    }
    uint32_t group = uint32_t(runs.begin) / each, done = uint32_t(runs.begin) % each;
    for (int64_t run = runs.begin; run < runs.end; ++run) {
      write(group);
      if (++done == each) done = 0, ++group;
    }
  }

  static void read_field(const Matrix& matrix, const Field& field, const char* tile, Range runs,
                         float* line) {
    if (field.bits == 0) {
      with_floats(matrix.float_type, tile + field.start,
                  [&](auto floats) { fill(matrix, runs, line, floats); });
      return;
    }
    const Integers integers(field, tile);
    for (int64_t block = uint32_t(runs.begin) / matrix.runs_per_block; runs.begin < runs.end; ++block) {
      Floats factors[kVectors];
      with_floats(matrix.float_type, tile + field.block_start, [&](auto floats) {
        ABELE_UNROLL
        for (int v = 0; v < kVectors; ++v) factors[v] = floats(block, v, nullptr);
      });
      const int64_t end = smaller(runs.end, (block + 1) * matrix.runs_per_block);
      fill(matrix, {runs.begin, end}, line,
           [&](int64_t group, int v, const float*) { return integers(group, v) * factors[v]; });
      line += (end - runs.begin) * kStripWidth;
      runs.begin = end;
    }
  }
};

}  // namespace
}  // namespace abele::matmul::packed

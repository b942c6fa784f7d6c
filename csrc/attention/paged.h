// The operands that attention and the store have in common: a paged KV cache, and each token's place in it.
//
//   keys and values (P, L, Hkv, S, D), scales (P, L, Hkv, 2, S) or (P, L, Hkv, 2, 0),
//   table (slots, N), slots (T,), positions (T,), layer ()
//
// The keys and values of a single page may lack the first axis.
#pragma once

#include <limits>
#include <optional>
#include <string>

#include "attention/routines.h"
#include "ffi/batch.h"

namespace abele::attention {

struct Paged {
  ffi::AnyBuffer keys, values, scales, table, slots, positions, layer;

  static std::optional<EntryType> type_of(const ffi::AnyBuffer& entries) {
    if (entries.element_type() == ffi::F32) return EntryType::kFloat32;
    if (entries.element_type() == ffi::F16) return EntryType::kFloat16;
    if (entries.element_type() == ffi::S8) return EntryType::kInt8;
    return std::nullopt;
  }

  bool types_agree() const {
    for (const ffi::AnyBuffer& indices : {table, slots, positions, layer}) {
      if (indices.element_type() != ffi::S32) return false;
    }
    return type_of(keys) && type_of(values) && scales.element_type() == ffi::F32;
  }

  int64_t layers() const { return keys.dimensions().last(4)[0]; }
  int64_t heads() const { return keys.dimensions().last(4)[1]; }
  int64_t page_size() const { return keys.dimensions().last(4)[2]; }
  int64_t depth() const { return keys.dimensions().last(4)[3]; }

  bool shapes_agree(const Batch& batch, int64_t tokens) const {
    const size_t rank = batch.fits(keys, 5) ? 5 : 4;
    if (!batch.fits(keys, rank) || !batch.fits(values, rank) || !batch.fits(scales, 5) ||
        !batch.fits(table, 2) || !batch.fits(slots, 1) || !batch.fits(positions, 1) ||
        !batch.fits(layer, 0)) {
      return false;
    }
    return keys.dimensions().last(rank) == values.dimensions().last(rank) && keys.element_count() > 0 &&
           batch.size(scales, 0) == (rank == 5 ? batch.size(keys, 0) : 1) &&
           batch.size(scales, 1) == layers() && batch.size(scales, 2) == heads() &&
           batch.size(scales, 3) == 2 &&
           (batch.size(scales, 4) == page_size() || batch.size(scales, 4) == 0) &&
           batch.size(slots, 0) == tokens && batch.size(positions, 0) == tokens &&
           batch.size(table, 1) * page_size() <= std::numeric_limits<int32_t>::max();
  }

  Cache cache(const Batch& batch, int64_t index) const {
    return {{batch.slice<char>(keys, index), batch.slice<char>(values, index)},
            {*type_of(keys), *type_of(values)},
            scales.element_count() ? batch.slice<float>(scales, index) : nullptr,
            *batch.slice<int32_t>(layer, index),
            layers(),
            heads(),
            page_size(),
            depth()};
  }

  const int32_t* pages_of(const Batch& batch, int64_t index, int64_t slot) const {
    return batch.slice<int32_t>(table, index) + slot * batch.size(table, 1);
  }

  // Why the tokens of one member of the batch, or those before them, cannot be reached. Empty if they can.
  std::string fault(const Batch& batch, int64_t index) const {
    const auto outside = [](const char* name, int64_t value, int64_t size) {
      return name + (" " + std::to_string(value)) + " is outside the cache of " + std::to_string(size) + " " +
             name + "s";
    };
    const Cache own = cache(batch, index);
    if (own.layer < 0 || own.layer >= own.layers) return outside("layer", own.layer, own.layers);
    const int64_t capacity = batch.size(table, 1) * own.page_size, page_count = batch.size(scales, 0);
    const int32_t *slot = batch.slice<int32_t>(slots, index),
                  *position = batch.slice<int32_t>(positions, index);
    for (int64_t token = 0, checked = 0; token < batch.size(slots, 0); ++token) {
      if (slot[token] < 0) continue;
      if (slot[token] >= batch.size(table, 0)) return outside("slot", slot[token], batch.size(table, 0));
      if (position[token] < 0 || position[token] >= capacity)
        return outside("position", position[token], capacity);
      if (token == 0 || slot[token] != slot[token - 1]) checked = 0;
      for (const int32_t* pages = pages_of(batch, index, slot[token]);
           checked * own.page_size <= position[token]; ++checked) {
        if (pages[checked] < 0 || pages[checked] >= page_count)
          return outside("page", pages[checked], page_count);
      }
    }
    return {};
  }
};

}  // namespace abele::attention

// The element types that a Map can read and write, in the order of pycnn.dtypes.ALL.
#pragma once

#include <bit>

#include "simd.h"

namespace VARIANT {

// Rounds to nearest, ties to even.
struct Float16 {
  static constexpr uint16_t kSign = 0x8000, kInfinite = 0x7c00, kNaN = 0x7e00;
  uint16_t bits;

  explicit Float16(float value) {
    const float size = std::abs(value);
    // Adding 2^13 times the value's binade rounds away the 13 bits that do not fit.
    const uint32_t binade = std::bit_cast<uint32_t>(std::max(size, 0x1p-14f)) & 0x7f800000;
    const float rounder = std::bit_cast<float>(binade) * 0x1p13f,
                rounded = size + rounder - rounder;
    const uint16_t finite = std::bit_cast<uint32_t>(rounded * 0x1p-112f) >> 13;
    bits = (value != value  ? kNaN
            : size >= 65520 ? kInfinite
                            : finite) |
           (std::signbit(value) ? kSign : 0);
  }

  operator float() const {
    const uint32_t magnitude = bits & ~kSign;
    const float size = magnitude >= kInfinite ? std::bit_cast<float>(magnitude << 13 | 0x7f800000)
                                              : std::bit_cast<float>(magnitude << 13) * 0x1p112f;
    return bits & kSign ? -size : size;
  }
};

using StoredTypes =
    std::tuple<bool, uint8_t, int8_t, int16_t, int32_t, Index, Float16, BFloat16, float, double>;

// Calls visit with `data` as a pointer to stored type number `type`.
template <class Visit>
PYCNN_INLINE void as_stored(Index type, void* data, Visit visit) {
  dispatch<std::tuple_size_v<StoredTypes>>(
      type, [&](auto i) { visit(static_cast<std::tuple_element_t<i, StoredTypes>*>(data)); });
}

}  // namespace VARIANT

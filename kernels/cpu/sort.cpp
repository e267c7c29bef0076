// A stable sort along the middle axis of an (outer, length, inner) array; threads take whole lines.
// Values become unsigned keys in the same order, which long lines sort by their bytes.
#include <bit>

#include "lines.h"

namespace VARIANT {
namespace {

using Key = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

// Every NaN gets the largest key, and both zeros the same one.
template <class Value>
PYCNN_INLINE Key key_of(Value value) {
  constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
  if constexpr (std::is_integral_v<Value>) return Key(value) ^ kSign;
  const Key bits = std::bit_cast<Key>(value == 0 ? Value(0) : value);
  return value != value ? ~Key(0) : bits & kSign ? ~bits : bits | kSign;
}

struct Item {
  Key key;
  Index position;
};

// Up to this length, counting for each key the ones before it is quickest: it never branches.
constexpr Index kMaxCounted = 16 * kLanes;

void sort_by_counting(const Key* keys, Index length, Item* sorted) {
  for (Index i = 0; i < length; ++i) {
    Key rank = 0;
    for (Index j = 0; j < i; ++j) rank += keys[j] <= keys[i];
    for (Index j = i + 1; j < length; ++j) rank += keys[j] < keys[i];
    sorted[rank].position = i;
  }
}

// Least significant byte first. Returns whichever buffer holds the result.
Item* radix_sort(const Key* keys, Index length, Item* items, Item* spare) {
  Key varying = 0;
  for (Index i = 0; i < length; ++i) items[i] = {keys[i], i}, varying |= keys[i] ^ keys[0];
  for (unsigned shift = 0; shift < 8 * sizeof(Key); shift += 8) {
    const auto digit = [shift](Key key) { return uint8_t(key >> shift); };
    if (!digit(varying)) continue;
    Index starts[256] = {}, total = 0;
    for (Index i = 0; i < length; ++i) ++starts[digit(keys[i])];
    for (Index& start : starts) start = std::exchange(total, total + start);
    for (Index i = 0; i < length; ++i) spare[starts[digit(items[i].key)]++] = items[i];
    std::swap(items, spare);
  }
  return items;
}

// If so few are wanted, and a small part of the line, most keys cost one comparison.
constexpr Index kMaxInserted = 32;

void insert_least(const Key* keys, Index length, Index wanted, Item* least) {
  const auto insert = [&](Index i, Index at) {
    for (; at > 0 && keys[i] < least[at - 1].key; --at) least[at] = least[at - 1];
    least[at] = {keys[i], i};
  };
  for (Index i = 0; i < wanted; ++i) insert(i, i);
  for (Index i = wanted; i < length; ++i) {
    if (keys[i] < least[wanted - 1].key) insert(i, wanted - 1);
  }
}

// Gives the first `wanted` of each sorted line.
void sort(Share share, const Real* x, Real* y, Index* indices, Extent e, Index wanted,
          bool descending) {
  Scratch scratch;
  Key* const keys = scratch.take<Key>(e.length);
  Item* const items = scratch.take<Item>(2 * e.length);
  const Key flip = descending ? ~Key(0) : 0;
  for (const Index line : share.of(e.outer * e.inner)) {
    const Index first = line / e.inner * e.length * e.inner + line % e.inner;
    for (Index i = 0; i < e.length; ++i) keys[i] = key_of(x[first + i * e.inner]) ^ flip;
    const Item* sorted = items;
    if (wanted <= std::min(kMaxInserted, e.length / 8))
      insert_least(keys, e.length, wanted, items);
    else if (e.length <= kMaxCounted)
      sort_by_counting(keys, e.length, items);
    else
      sorted = radix_sort(keys, e.length, items, items + e.length);
    const Index out = line / e.inner * wanted * e.inner + line % e.inner;
    for (Index i = 0; i < wanted; ++i) {
      indices[out + i * e.inner] = sorted[i].position;
      y[out + i * e.inner] = x[first + sorted[i].position * e.inner];
    }
  }
}

EXPORT_KERNELS(KERNEL(sort));

}  // namespace
}  // namespace VARIANT

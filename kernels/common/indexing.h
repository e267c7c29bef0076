// Indices into a line of `size` values.
#pragma once

// An index from `lowest` to -1 counts from the end; `lowest` is -size, or 0 if none may.
PYCNN_INLINE long long wrapped(long long index, long long lowest) {
  return index < 0 && index >= lowest ? index - lowest : index;
}

// The gradient of group norm, for one element or a vector of them.
#pragma once

#include "normalisation.h"

// Of one group. With g = dy * gamma, `offset` is the mean of g and `slope` that of g * normalised
// x.
template <class V>
struct GroupBackward {
  V mean, inverse, offset, slope;

  PYCNN_INLINE V normalised(V x) const { return (x - mean) * inverse; }
  PYCNN_INLINE V dx(V g, V x) const { return (g - offset - normalised(x) * slope) * inverse; }
};

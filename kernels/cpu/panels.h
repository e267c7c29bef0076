// Filters are multiplied a panel at a time: a few vectors' worth of them, side by side.
#pragma once

#include "simd.h"

namespace VARIANT {

struct Panel {
  Index group;
  Index first;    // its first filter, counted within the group
  Index channel;  // the same, counted over all groups
  Index columns;
};

// Each of `groups` has `filters` filters, which see `channels` input channels.
struct Panels {
  Index groups, filters, channels, width;

  Index count() const { return groups * ceil_div(filters, width); }

  Panel operator[](Index index) const {
    const Index per_group = ceil_div(filters, width);
    const Index group = index / per_group, first = index % per_group * width;
    return {group, first, group * filters + first, std::min(width, filters - first)};
  }

  Index first_input(const Panel& panel) const { return panel.group * channels; }
};

// A matrix in which rows or columns, or both, are contiguous.
struct Strides {
  Index row, column;
};

// Copies a matrix, transposing in registers if the two sides are contiguous in different ways.
void copy_matrix(const Real* from, Strides from_strides, Real* to, Strides to_strides, Index rows,
                 Index columns);

}  // namespace VARIANT

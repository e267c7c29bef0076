// Filters are multiplied a panel at a time: a few vectors' worth of them, side by side.
#pragma once

#include "factors.h"

namespace VARIANT {

struct Panel {
  Index group;
  Index first;    // its first filter, counted within the group
  Index channel;  // the same, counted over all groups
  Index columns;
};

// Each of `groups` has `filters` filters, which see `channels` input channels.
// With `group_lanes`, groups of that many filters count as one, and share panels of one vector.
struct Panels {
  Index groups, filters, channels, width, group_lanes;

  Index count() const { return groups * ceil_div(filters, width); }

  Panel operator[](Index index) const {
    const Index per_group = ceil_div(filters, width);
    const Index group = index / per_group, first = index % per_group * width;
    return {group, first, group * filters + first, std::min(width, filters - first)};
  }

  // The steps that a product takes through the channels, and a panel's packed weights for one tap.
  Index steps() const { return ceil_div(channels, kDepth); }
  Index packed_size() const { return steps() * kDepth * width; }

  Index true_group(const Panel& panel) const {
    return group_lanes ? panel.first / group_lanes : panel.group;
  }
  Index first_input(const Panel& panel) const { return true_group(panel) * channels; }
};

// A matrix in which rows or columns, or both, are contiguous.
struct Strides {
  Index row, column;
};

// Copies a matrix, transposing in registers if the two sides are contiguous in different ways.
template <class From, class To>
void copy_matrix(const From* from, Strides from_strides, To* to, Strides to_strides, Index rows,
                 Index columns);

// Copies a matrix as the right side of a product, with each kDepth rows in one of `width` lanes.
// It writes whole vectors, filled out with zeros.
void pack_matrix(const Stored* from, Strides strides, Index rows, Index columns, Stored* to,
                 Index width);

}  // namespace VARIANT

// Winograd works through a band a run of cells at a time.
#pragma once

#include "bands.h"
#include "panels.h"
#include "winograd_transforms.h"

namespace VARIANT {

// Some adjacent cells of a band, or slots of the planes.
struct Run {
  Index first, count;
};

// Where the cells of a run lie in the output, which the last row and column of them may hang over.
// The point at infinity serves only a cell's last row or column, so such cells can do without some
// products. They lie in the planes in an order that makes the cells of every product adjacent.
class Cells {
 public:
  // Of a cell's first output, and how much of it is inside.
  struct Place {
    Index image, top, left, rows, columns;
  };

  Cells(Scratch& scratch, Index most, const Window& patches, Index height, Index width)
      : side_(patches.rows.stride),
        across_(patches.cols.out),
        height_(height),
        width_(width),
        places_(scratch.take<Place>(most)),
        slots_(scratch.take<Index>(most)),
        order_(scratch.take<Index>(most)) {}

  void take(const Band& band, Run run) {
    for (Index cell = 0; cell < run.count; ++cell) {
      const Index line = (run.first + cell) / across_, left = (run.first + cell) % across_ * side_,
                  top = (band.first_row + line % band.rows) * side_;
      places_[cell] = {band.first_image + line / band.rows, top, left,
                       std::min(side_, height_ - top), std::min(side_, width_ - left)};
    }
    Index slot = 0;
    for (int kind = 0; kind < kKinds; ends_[kind++] = slot) {
      for (Index cell = 0; cell < run.count; ++cell) {
        if (kind_of(places_[cell]) == kind) order_[slot] = cell, slots_[cell] = slot++;
      }
    }
  }

  Index count() const { return ends_[kCorner]; }
  const Place& operator[](Index cell) const { return places_[cell]; }
  Index slot_of(Index cell) const { return slots_[cell]; }
  Index cell_in(Index slot) const { return order_[slot]; }

  // The slots of the cells that need a product.
  Run needing(Index product) const {
    const bool last_row = product / kPoints == kPoints - 1,
               last_column = product % kPoints == kPoints - 1;
    const Index first = last_column ? ends_[kThin] : 0;
    return {first, ends_[last_row ? kWhole : last_column ? kShort : kCorner] - first};
  }

 private:
  enum Kind { kThin, kWhole, kShort, kCorner, kKinds };

  Kind kind_of(const Place& place) const {
    if (place.rows == side_) return place.columns == side_ ? kWhole : kThin;
    return place.columns == side_ ? kShort : kCorner;
  }

  Index side_, across_, height_, width_, ends_[kKinds] = {};
  Place* places_;
  Index *slots_, *order_;
};

// For each run of at most `cells` cells, calls visit(run, panel number) for each of this thread's
// panels, after begin(run, panel) for the first of each group.
template <class Begin, class Visit>
void for_each_run(Share filter_share, Index band_cells, Index cells, const Panels& panels,
                  Begin begin, Visit visit) {
  for (Share part{0, ceil_div(band_cells, cells)}; part.thread < part.threads; ++part.thread) {
    const Run run{part.begin(band_cells), part.end(band_cells) - part.begin(band_cells)};
    Index group = -1;
    for (const Index number : filter_share.of(panels.count())) {
      if (const Panel panel = panels[number]; std::exchange(group, panel.group) != panel.group)
        begin(run, panel);
      visit(run, number);
    }
  }
}

}  // namespace VARIANT

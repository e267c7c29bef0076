// Wgrad for wgmma.cu. A tile's rows are filters, and each 64 of its columns are 64 channels of one
// tap. A step sums over one box of pixels, and each split of the boxes stores its own copy of dw.
//
// Boxes must divide the rows and columns of dy. One that overhung would multiply zeros by parts of
// x that the tap does not read, and so spread an infinity there to it.
#pragma once

#include "products.cuh"
#include "wgmma.cuh"

template <class Conv, WgmmaTile kTile>
struct FilterTask {
  using T = typename Conv::T;
  using Index = typename Conv::Index;
  using Source = SourceBox<Conv, kTile.halo>;
  static constexpr int kPanelBytes = Conv::kBoxPixels * kLineBytes, kAcross = kTile.cols / kPanel;
  static constexpr int kBoxes = kAcross / Source::kTaps;  // of x, in a stage
  static constexpr int kABytes = kTile.panels() * kPanelBytes, kBBytes = kBoxes * Source::kBytes;
  static constexpr int kReuse = 1, kTapBytes = Source::kTapBytes;
  static constexpr int kWindowPanels = Conv::kTaps * Source::kPanels;
  static constexpr int kColumnTiles = ceil_div(kWindowPanels, kAcross);
  static constexpr int kRowTiles = ceil_div(Conv::kGroupK, kTile.rows);
  static constexpr int kTiles = Conv::kParts * kRowTiles * kColumnTiles;

  Conv geometry;
  int first_filter, first_panel, split;
  StepRange steps;

  // The tiles of one split are neighbours, so they run together and share its boxes in L2.
  PYCNN_INLINE FilterTask(const Arguments<T, Index>& args, unsigned number, unsigned tasks)
      : geometry(args, number % kTiles / (kRowTiles * kColumnTiles)),
        first_filter(number / kColumnTiles % kRowTiles * kTile.rows),
        first_panel(number % kColumnTiles * kAcross),
        split(number / kTiles),
        steps(StepRange::share<kTwoPass>(args.pixels / Conv::kBoxPixels, split, tasks / kTiles)) {}

  PYCNN_INLINE int loads() const { return steps.count; }

  template <class Stages>
  PYCNN_INLINE void load_a(Stages& ring, const TensorMap& map) const {
    fill(ring, [&](Pixel<Index> corner, char* stage, Mbarrier& full) {
      for (int i = 0; i < kTile.panels(); ++i) {
        const int filter = first_filter + i * kPanel, image = corner.image;
        cp_async_bulk_tensor(stage + i * kPanelBytes, map,
                             {filter, geometry.group, corner.col, image, corner.row}, full);
      }
    });
  }

  template <class Stages>
  PYCNN_INLINE void load_b(Stages& ring, const TensorMap& map) const {
    fill(ring, [&](Pixel<Index> corner, char* stage, Mbarrier& full) {
#pragma unroll
      for (int i = 0; i < kBoxes; ++i)
        Source::copy(stage + i * Source::kBytes, map, geometry, corner, panel_start(i), full);
    });
  }

  // In a box with a halo, the panels of the taps overlap.
  PYCNN_INLINE static void start(float (&sums)[kTile.cols / 2], const char* a, const char* b) {
    constexpr int kPanelStride = kTile.halo ? kTapBytes : kPanelBytes;
#pragma unroll
    for (int k = 0; k < Conv::kBoxPixels; k += 16)
      wgmma_mma_async<T, false, false>(sums, descriptor<false>(a, k),
                                       descriptor<false, kPanelStride>(b, k));
  }

  // Straight from the registers: four lanes fill a sector.
  struct Store {
    int panel;

    PYCNN_INLINE Store(char*, const TensorMap&, int panel) : panel(panel) {}
    PYCNN_INLINE void prepare(const FilterTask&) const {}
    PYCNN_INLINE void finish(const FilterTask&) const {}

    PYCNN_INLINE void put(const FilterTask& task, const float (&sums)[kTile.cols / 2], bool) const {
      const Conv& geometry = task.geometry;
      const int first = task.first_filter + panel * kPanel + threadIdx.x / kWarp % 4 * 16;
      const Index copy = Index(task.split) * Conv::kLayer.k + geometry.group * Conv::kGroupK;
#pragma unroll
      for (int i = 0; i < kTile.cols / 8; ++i) {
        const Tap tap = task.panel_start(i / 8);
        const int channel = tap.channel + i % 8 * 8;
        if (task.first_panel + i / 8 >= kWindowPanels || channel >= Conv::kGroupC) continue;
        float* dw = geometry.args.data.dw + geometry.filter_tap(tap.row, tap.col) * Conv::kGroupC;
        for_each_in_fragment(sums + 4 * i, first, channel, [&](int filter, int c, auto pair) {
          if (filter < Conv::kGroupK)
            Lanes<float, 2>::store(dw + (copy + filter) * Conv::kFilterSize + c, pair);
        });
      }
    }
  };

 private:
  // The window's element at the start of one of the tile's panels. Rows of taps run fastest.
  PYCNN_INLINE Tap panel_start(int across) const {
    const unsigned panel = first_panel + across, strip = panel / Conv::Rows::kMaxTaps;
    return {int(panel % Conv::Rows::kMaxTaps), int(strip / Source::kPanels),
            int(strip % Source::kPanels * kPanel)};
  }

  template <class Stages, class Copy>
  PYCNN_INLINE void fill(Stages& ring, Copy copy) const {
#pragma unroll 1
    for (int step = steps.first; step < steps.first + steps.count; ++step) {
      const Pixel<Index> corner = geometry.pixel_at(Index(step) * Conv::kBoxPixels);
      ring.fill([&](char* stage, Mbarrier& full) { copy(corner, stage, full); });
    }
  }
};

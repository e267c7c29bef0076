// Forward and dgrad for wgmma.cu. A tile's rows are channels of the result, and its columns are one
// box of pixels, which may thus be any multiple of 8. A step sums over 64 channels of one tap.
#pragma once

#include "epilogue.cuh"
#include "wgmma.cuh"

// A warpgroup's results, rounded: a panel with a line for each pixel, as TMA stores it.
template <class T, int kPixels>
struct ResultPanel {
  using ThreadGroup = Warpgroup;
  static constexpr int kRows = kPixels, kCols = kPanel;

  char* sums;

  PYCNN_INLINE T* at(unsigned pixel, int channel) const {
    return reinterpret_cast<T*>(sums + pixel * kLineBytes) + (channel ^ pixel % 8 * 8);
  }

  template <int N>
  PYCNN_INLINE Vec<float, N> get(int pixel, int channel) const {
    return Lanes<float, N>::load(at(pixel, channel));
  }

  // A thread has the sums of two channels, 8 apart, and `bias` is theirs.
  template <bool kBiased>
  PYCNN_INLINE void put(const float (&sums)[kPixels / 2], Vec<float, 2> bias) const {
    T* line = at(threadIdx.x % 8, threadIdx.x / kWarp % 4 * 16 + threadIdx.x / 8 % 2 * 8);
    const auto pair = [&](int i) {
      const float low = sums[2 * i], high = sums[2 * i + 1];
      return kBiased ? pack_pair<T>(low + bias[i % 2], high + bias[i % 2])
                     : pack_pair<T>(low, high);
    };
#pragma unroll
    for (int i = 0; i < kPixels / 8; ++i)
      stmatrix_x2_trans(line + i * 8 * kPanel, {pair(2 * i), pair(2 * i + 1)});
  }
};

// The taps along one axis that reach the source from some position of a box.
struct TapRange {
  int first, end;

  template <class Axis>
  PYCNN_INLINE static TapRange inside(const Axis& axis, int position, int positions, int size) {
    const int before = -axis.start(position + positions - 1), left = size - axis.start(position);
    const int first = ceil_div(max(before, 0), Axis::kDilation);
    return {first, max(first, min(axis.taps, ceil_div(max(left, 0), Axis::kDilation)))};
  }

  PYCNN_INLINE int count() const { return end - first; }
};

PYCNN_INLINE constexpr Layer without_bias(Layer layer) {
  layer.bias = false;
  return layer;
}

template <class Biased, WgmmaTile kTile>
struct ImageTask {
  using T = typename Biased::T;
  using Index = typename Biased::Index;
  // The bias is added before the sums are rounded, and so before the epilogue.
  using Conv = ConvGeometry<T, Index, without_bias(Biased::kLayer)>;
  using Source = SourceBox<Conv, kTile.halo>;
  static constexpr int kABytes = kTile.rows * kLineBytes, kBBytes = Source::kBytes;
  static constexpr int kReuse = Source::kTaps, kTapBytes = Source::kTapBytes;
  static constexpr int kRowTiles = ceil_div(Conv::kResultChannels, kTile.rows);
  // Tasks that read the same box are neighbours, so they run together and share it in L2.
  // If the blocks are a multiple of this many, each keeps to the same channels.
  static constexpr int kSlices = Conv::kLayer.groups * kRowTiles;

  int place;  // among the tasks of its channels
  int first_channel;
  Conv geometry;
  Index first_pixel = Index(place / Conv::kPhases) * Conv::kBoxPixels;
  Pixel<Index> corner = geometry.pixel_at(first_pixel);
  TapRange rows{0, geometry.rows.taps}, cols{0, geometry.cols.taps};

  PYCNN_INLINE ImageTask(const Arguments<T, Index>& args, unsigned number, int)
      : place(number / kSlices),
        first_channel(number % kRowTiles * kTile.rows),
        geometry(args, number % kSlices / kRowTiles * Conv::kPhases + phase(number)) {
    constexpr Axis down = Conv::kLayer.window.rows, across = Conv::kLayer.window.cols;
    if (kTile.resident) return;  // its stages are in the order of all the taps
    if (down.taps > 1 && !kTile.halo)
      rows = TapRange::inside(geometry.rows, corner.row, Source::kBox.rows,
                              Conv::kDgrad ? down.out : down.size);
    if (across.taps > 1)
      cols = TapRange::inside(geometry.cols, corner.col, Source::kBox.cols,
                              Conv::kDgrad ? across.out : across.size);
  }

  PYCNN_INLINE int loads() const { return cols.count() * Source::kPanels * rows.count() / kReuse; }

  // The map is of w as (channel, tap, filter, group, 0).
  template <class Stages>
  PYCNN_INLINE void load_a(Stages& ring, const TensorMap& map) const {
    fill<1>(ring, [&](Tap tap, char* stage, Mbarrier& full) {
      for (int i = 0; i < kTile.panels(); ++i) {
        const int own = first_channel + i * kPanel, number = geometry.filter_tap(tap.row, tap.col);
        const int channel = Conv::kDgrad ? own : tap.channel;
        const int filter = Conv::kDgrad ? tap.channel : own;
        cp_async_bulk_tensor(stage + i * kPanel * kLineBytes, map,
                             {channel, number, filter, geometry.group, 0}, full);
      }
    });
  }

  template <class Stages>
  PYCNN_INLINE void load_b(Stages& ring, const TensorMap& map) const {
    fill<kReuse>(ring, [&](Tap tap, char* stage, Mbarrier& full) {
      Source::copy(stage, map, geometry, corner, tap, full);
    });
  }

  PYCNN_INLINE static void start(float (&sums)[kTile.cols / 2], const char* a, const char* b) {
    // Past the channels of a narrow source, a panel holds only zeros.
#pragma unroll
    for (int k = 0; k < const_min(Conv::kSourceChannels, kPanel); k += 16) {
      wgmma_mma_async<T, Conv::kForward, true>(sums, descriptor<Conv::kForward>(a, k),
                                               descriptor<true>(b, k));
    }
  }

  // A warpgroup's way out for all of its tasks. It keeps their statistics until the end.
  struct Store {
    using Panel = ResultPanel<T, kTile.cols>;
    using Epilogue = ImageEpilogue<Conv, Panel, true>;

    Panel staged;
    const TensorMap& map;
    int panel;
    Vec<float, 2> bias{0};
    typename Epilogue::Tally tally;

    PYCNN_INLINE int channel(const ImageTask& task) const {
      return task.first_channel + panel * kPanel;
    }

    PYCNN_INLINE Epilogue epilogue(const ImageTask& task) const {
      return {task.geometry, task.first_pixel, channel(task)};
    }

    // Starts loads whose latency the main loop hides.
    PYCNN_INLINE void prepare(const ImageTask& task) {
      epilogue(task).prefetch();
#pragma unroll
      for (int i = 0; i < 2 * Biased::kLayer.bias; ++i) {
        const int own = channel(task) + threadIdx.x / kWarp % 4 * 16 + threadIdx.x / 4 % 8 + 8 * i;
        if (own < Conv::kGroupK)
          bias[i] = task.geometry.args.data.bias[task.geometry.group * Conv::kGroupK + own];
      }
    }

    PYCNN_INLINE void put(const ImageTask& task, const float (&sums)[kTile.cols / 2], bool first) {
      await_stores();
      Warpgroup::sync();  // the last results have been read
      staged.template put<Biased::kLayer.bias>(sums, bias);
      if constexpr (!Epilogue::kInPlace || Epilogue::kElementwise || Conv::kLayer.statistics) {
        Warpgroup::sync();  // and these are whole
        epilogue(task).store(staged, task.first_pixel, tally, first);
      }
      if constexpr (Epilogue::kInPlace) {
        fence_proxy_async();
        Warpgroup::sync();  // before TMA reads them
        if (!Warpgroup::leads() || channel(task) >= Conv::kResultChannels) return;
        const auto [image, row, col, _] = task.corner;
        cp_async_bulk_tensor(map, {channel(task), task.geometry.group, col, int(image), row},
                             staged.sums);
        cp_async_bulk_commit_group();
      }
    }

    PYCNN_INLINE void finish(const ImageTask& first) const {
      await_stores();
      if (channel(first) < Conv::kResultChannels)
        epilogue(first).template merge<kTile.fan_in>(tally, staged, first.place);
    }

    PYCNN_INLINE static void await_stores() {
      if (Epilogue::kInPlace && Warpgroup::leads()) cp_async_bulk_wait_group_read();
    }
  };

 private:
  // Phases differ in length, and the first and last most. So each block takes them in opposite
  // pairs, and meets all in turn. The blocks must be a multiple of kSlices * kPhases.
  PYCNN_INLINE static int phase(unsigned number) {
    const unsigned round = number / gridDim.x;
    const int turned = (number / kSlices + round / 2 * 2) % Conv::kPhases;
    return round % 2 ? Conv::kPhases - 1 - turned : turned;
  }

  // A stage for every kRows taps down the window.
  template <int kRows, class Stages, class Copy>
  PYCNN_INLINE void fill(Stages& ring, Copy copy) const {
#pragma unroll 1
    for (int col = cols.first; col < cols.end; ++col) {
#pragma unroll 1
      for (int channel = 0; channel < Conv::kSourceChannels; channel += kPanel) {
#pragma unroll 1
        for (int row = rows.first; row < rows.end; row += kRows)
          ring.fill([&](char* stage, Mbarrier& full) { copy({row, col, channel}, stage, full); });
      }
    }
  }
};

// The matrix products of implicit.cu on Hopper's own instructions.
// Blocks    One to an SM, each taking tiles in turn. One thread has TMA fill a ring of stages,
//           running ahead into the next tile; two warpgroups multiply and store.
// Operands  Made of panels: 64 lines of 64 channels, swizzled. A box of pixels under one tap is the
//           same box of the source at shifted coordinates, so TMA does all indexing.
//           forward, dgrad: the tile's rows are one box; a step is 64 channels of one tap.
//           wgrad: a step is one box of 64 pixels; each 64 columns are 64 channels of one tap.
//           Each split stores its own copy of dw.
// Shared    The stages, then the staged sums, which leave a piece of the columns at a time.
// Requires  sm_90a, 16-bit types, and groups of a multiple of 8 channels and filters.
// Edges     TMA reads zeros outside a tensor, and so in the padding.
#include "epilogue.cuh"
#include "products.cuh"
#include "ring.cuh"

struct WgmmaTile {
  int rows, cols, stages;
};

constexpr int kPanel = 64, kPanelBytes = kPanel * kPanel * 2;
constexpr int kWarpgroup = 4 * kWarp;
constexpr int kPieceSums = 8192;
// The block starts with 168 registers a thread, and the producer gives up most of its own.
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

// Shared memory opens with a verdict and the ring's barriers, padded to the swizzle's period.
constexpr int kHeaderBytes = 1024;
extern __shared__ __align__(kHeaderBytes)
char shared[];

struct Consumers {
  static constexpr int kThreads = 2 * kWarpgroup;
  PYCNN_INLINE static bool leads() { return threadIdx.x == 0; }
  PYCNN_INLINE static void sync() { bar_sync<1, kThreads>(); }

  // Only the leader ever votes.
  PYCNN_INLINE static bool any(bool vote) {
    if (leads()) shared[0] = vote;
    sync();
    return shared[0];
  }
};

// How wgmma finds 16 terms, from `k` on, in the panels that start at `first`.
template <bool kKMajor>
PYCNN_INLINE unsigned long long descriptor(const char* first, int k) {
  constexpr unsigned long long kNextPanel = kKMajor ? 16 : kPanelBytes, kNext8Lines = 8 * 128;
  constexpr unsigned long long kLayout =
      1ULL << 62 /* swizzled by 128 bytes */ | kNext8Lines / 16 << 32 | kNextPanel / 16 << 16;
  const unsigned start = shared_address(first) % (1 << 18) / 16;
  return kLayout | start + k * (kKMajor ? 2 : 128) / 16;
}

// One tile's work, as the producer and the consumers both see it.
template <class Conv, WgmmaTile kTile>
struct Task {
  using Index = typename Conv::Index;
  static constexpr int kPanelsPerTap = ceil_div(Conv::kSourceChannels, kPanel);
  static constexpr int kColumns =
      Conv::kWgrad ? Conv::kTaps * kPanelsPerTap * kPanel : Conv::kResultChannels;
  static constexpr int kABytes = kTile.rows / kPanel * kPanelBytes;

  Job<Index> job;
  Conv geometry;
  int first_column;
  StepRange steps;

  PYCNN_INLINE Task(const Arguments<typename Conv::T, Index>& args, int number, int tiles,
                    int splits)
      : job(Job<Index>::template of<Conv, kTile.rows, ceil_div(kColumns, kTile.cols)>(
            args, Conv::kWgrad ? number % tiles : number, Conv::kWgrad ? number / tiles : 0)),
        geometry(args, job.part),
        first_column(job.column_tile * kTile.cols),
        steps(Conv::kWgrad
                  ? StepRange::share<kTwoPass>(args.pixels / kPanel, job.split, splits)
                  : StepRange{0, geometry.rows.taps * geometry.cols.taps * kPanelsPerTap}) {}

  // The window's element at the start of one of its panels.
  PYCNN_INLINE Tap panel_start(unsigned panel) const {
    const int tap = panel / kPanelsPerTap, row = geometry.cols.over_taps(tap);
    return {row, tap - row * geometry.cols.taps, int(panel % kPanelsPerTap * kPanel)};
  }

  // `windows` maps the source as (channel, group, column, row, image). `other` maps dy likewise for
  // wgrad, and else w as (channel, tap, filter, group, 0).
  PYCNN_INLINE void copy(int step, char* stage, Mbarrier& barrier, const TensorMap& windows,
                         const TensorMap& other) const {
    const auto box = geometry.pixel_at(Conv::kWgrad ? Index(step) * kPanel : job.first_row);
    const int image = box.image, group = geometry.group;
    const auto copy_under = [&](Tap tap, char* to) {
      const int col = geometry.cols.start(box.col) + tap.col * Conv::Cols::kDilation;
      const int row = geometry.rows.start(box.row) + tap.row * Conv::Rows::kDilation;
      cp_async_bulk_tensor(to, windows, {tap.channel, group, col, row, image}, barrier);
    };
    const Tap tap = panel_start(step);
    if constexpr (Conv::kWgrad) {
      for (int i = 0; i < kTile.rows / kPanel; ++i) {
        const int filter = job.first_row + i * kPanel;
        cp_async_bulk_tensor(stage + i * kPanelBytes, other,
                             {filter, group, box.col, box.row, image}, barrier);
      }
    } else {
      copy_under(tap, stage);
    }
    for (int j = 0; j < kTile.cols / kPanel; ++j) {
      char* panel = stage + kABytes + j * kPanelBytes;
      const int column = first_column + j * kPanel;
      const int channel = Conv::kDgrad ? column : tap.channel;
      const int filter = Conv::kDgrad ? tap.channel : column;
      if constexpr (Conv::kWgrad)
        copy_under(panel_start(column / kPanel), panel);
      else
        cp_async_bulk_tensor(panel, other,
                             {channel, geometry.filter_tap(tap.row, tap.col), filter, group, 0},
                             barrier);
    }
  }

  // Which weight of a filter a column of wgrad's product is; past kFilterSize if none.
  PYCNN_INLINE static int weight_at(unsigned column) {
    const int tap = column / (kPanelsPerTap * kPanel), channel = column % (kPanelsPerTap * kPanel);
    return channel < Conv::kGroupC ? tap * Conv::kGroupC + channel : Conv::kFilterSize + 1;
  }
};

// One warpgroup's half of a tile: the upper or lower one, or the left or right if it is 64 high.
template <class Conv, WgmmaTile kTile>
struct WarpgroupProduct {
  static constexpr bool kSideBySide = kTile.rows == kPanel;
  static constexpr int kDown = kSideBySide ? 1 : kTile.rows / kPanel / 2;
  static constexpr int kCols = kSideBySide ? kTile.cols / 2 : kTile.cols;
  // Past the channels of a narrow source, a panel holds only zeros.
  static constexpr int kTileK = Conv::kWgrad ? kPanel : const_min(Conv::kSourceChannels, kPanel);

  int row = kSideBySide ? 0 : threadIdx.x / kWarpgroup * kDown * kPanel;
  int col = kSideBySide ? threadIdx.x / kWarpgroup * kCols : 0;
  float sums[kDown][kCols / 2] = {};

  template <class Stages>
  PYCNN_INLINE void multiply(Stages& ring, int steps) {
    for (int step = 0; step < steps; ++step) {
      const char* stage = ring.take();
      pin_sums();
      wgmma_fence();
      start(stage + row / kPanel * kPanelBytes, stage + (kTile.rows + col) / kPanel * kPanelBytes);
      wgmma_commit_group();
      wgmma_wait_group<1>();  // this step runs on, while the last one's stage is refilled
      if (step > 0) ring.release(2);
    }
    wgmma_wait_group<0>();
    pin_sums();
    if (steps > 0) ring.release(1);
  }

  // Puts those of its sums that lie in the tile's columns from `first` on.
  template <class Piece>
  PYCNN_INLINE void put(const Piece& piece, int first) const {
    const int warp_row = row + threadIdx.x / kWarp % 4 * 16;
#pragma unroll
    for (int own = 0; own < kCols; own += Piece::kCols) {
      if (col + own != first) continue;
#pragma unroll
      for (int i = 0; i < kDown * Piece::kCols / 8; ++i) {
        const int down = i % kDown, across = i / kDown * 8;
        for_each_in_fragment(sums[down] + (own + across) / 2, warp_row + down * kPanel, across,
                             [&](int r, int c, Vec<float, 2> pair) { piece.put(r, c, pair); });
      }
    }
  }

 private:
  PYCNN_INLINE void start(const char* a, const char* b) {
#pragma unroll
    for (int k = 0; k < kTileK; k += 16) {
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        wgmma_mma_async<typename Conv::T, !Conv::kWgrad, Conv::kForward>(
            sums[i], descriptor<!Conv::kWgrad>(a + i * kPanelBytes, k),
            descriptor<Conv::kForward>(b, k));
      }
    }
  }

  PYCNN_INLINE void pin_sums() {
#pragma unroll
    for (int i = 0; i < kDown * kCols / 2; ++i) pin(sums[i % kDown][i / kDown]);
  }
};

template <class Piece, class Conv, WgmmaTile kTile>
PYCNN_INLINE void store_tile(const Task<Conv, kTile>& task,
                             const WarpgroupProduct<Conv, kTile>& product, const Piece& piece) {
#pragma unroll 1
  for (int first = 0; first < kTile.cols; first += Piece::kCols) {
    const int column = task.first_column + first;
    if (column >= task.kColumns) break;
    const auto stage = [&] {
      Consumers::sync();  // the last piece has been read
      product.put(piece, first);
      Consumers::sync();  // and this one is whole
    };
    if constexpr (Conv::kWgrad) {
      stage();
      store_filter_gradients<Conv::kFilterSize, 4>(
          task.geometry, piece, task.job.first_row, task.job.split,
          [&](int at) { return task.weight_at(column + at); });
    } else {
      const ImageEpilogue<Conv, Piece> epilogue(task.geometry, task.job.first_row, column);
      stage();
      epilogue.store(piece);
    }
  }
}

template <class T, class Index, Layer kLayer, WgmmaTile kTile>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    conv_wgmma(const __grid_constant__ TensorMap windows, const __grid_constant__ TensorMap other,
               const Arguments<T, Index> args, int tiles, int splits) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  using Piece = Staging<float, kTile.rows, kPieceSums / kTile.rows, Consumers>;
  constexpr int kStageBytes = (kTile.rows + kTile.cols) / kPanel * kPanelBytes;
  using Stages = Ring<kTile.stages, kStageBytes>;
  char *stages = shared + kHeaderBytes, *staged = stages + kTile.stages * kStageBytes;
  wait_for_earlier_kernels();

  auto& barriers = *reinterpret_cast<typename Stages::Barriers*>(shared + sizeof(Mbarrier));
  Stages ring(stages, barriers, Consumers::kThreads / kWarp);
  if (threadIdx.x >= Consumers::kThreads) {
    setmaxnreg<kProducerRegisters, false>();
    if (threadIdx.x != Consumers::kThreads) return;
    for (int number = blockIdx.x; number < tiles * splits; number += gridDim.x) {
      const Task<Conv, kTile> task(args, number, tiles, splits);
#pragma unroll 1
      for (int step = task.steps.first; step < task.steps.first + task.steps.count; ++step)
        ring.fill(
            [&](char* stage, Mbarrier& full) { task.copy(step, stage, full, windows, other); });
    }
  } else {
    setmaxnreg<kConsumerRegisters, true>();
    for (int number = blockIdx.x; number < tiles * splits; number += gridDim.x) {
      const Task<Conv, kTile> task(args, number, tiles, splits);
      WarpgroupProduct<Conv, kTile> product;
      product.multiply(ring, task.steps.count);
      store_tile(task, product, Piece(staged));
    }
  }
}

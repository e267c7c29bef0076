// Writes out the patches of a range of pixels, for `conv_gemm` to multiply as a plain matrix.
// Threads   One for each 16 bytes of `columns`, which is (parts, pixels, pitch).
// Edges     Padding and the end of each line are written as zeros.
#include "matrices.cuh"

template <class T, class Index, Layer kLayer, int kThreads>
__global__ void __launch_bounds__(kThreads) im2col(const Arguments<T, Index> args, T* columns) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  constexpr int kPerLine = kUnrolledPitch<Conv> / kPackWidth<T>;
  wait_for_earlier_kernels();

  // Parts alternate from block to block, as neighbouring ones read neighbouring memory.
  const int part = blockIdx.x % Conv::kParts;
  const Index number = Index(blockIdx.x / Conv::kParts) * kThreads + threadIdx.x;
  const Index line = number / kPerLine;
  if (line >= args.pixels) return;
  const Conv geometry(args, part);
  const Patches<Conv> patches(geometry);
  Chunk<T, Patches<Conv>> chunk;
  chunk.fetch(patches.tensor, patches.line(args.first_pixel + line),
              {patches, int(number % kPerLine * kPackWidth<T>)});
  chunk.arrived().store(columns + (part * args.pixels * kPerLine + number) * kPackWidth<T>);
}

// Multiply-adds on registers alone: the most arithmetic that a core can do, for the roofline.
#include "simd.h"

namespace VARIANT {
namespace {

// Enough independent sums to hide the latency of every port, and few enough for 16 registers.
constexpr int kSums = 12;

// Each thread does rounds * kSums vector multiply-adds.
void multiply_add(Share, Index rounds) {
  volatile Real opaque = 0.5;  // or the compiler would work the sums out itself
  const Vec half(Real{opaque});
  Vec sums[kSums];
  UNROLLED for (Vec& sum : sums) sum = Vec(Real{opaque});
  for (; rounds > 0; --rounds) {
    UNROLLED for (Vec& sum : sums) sum = sum * half + half;
  }
  Vec total(0);
  UNROLLED for (const Vec& sum : sums) total += sum;
  opaque = total.lanes[0];
}

EXPORT_KERNELS(KERNEL(multiply_add));

}  // namespace
}  // namespace VARIANT

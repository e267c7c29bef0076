// The generator's next key, dropout and random fills.
#include "maths.h"

#include "../common/distributions.h"

namespace VARIANT {
namespace {

struct Generator {
  Key seed, draws;
};

// Threads of the host may draw at the same time, and each must get a key of its own.
void draw(Share, Generator* generator, Key* key) {
  *key = draw_key(generator->seed, __atomic_fetch_add(&generator->draws, 1, __ATOMIC_RELAXED));
}

void drop_out(Share share, const Real* x, const Key* key_at, Real* y, Index size, int threshold,
              double scale) {
  const Key key = *key_at;
  for (const Index i : share.of(size)) y[i] = dropout(x[i], key, i, threshold, Real(scale));
}

// Fills go a block at a time. Plain loops make the uniform numbers, so that the compiler vectorises
// their integer arithmetic.
constexpr int kBlock = 512;

// Calls visit(streams, first element, count) for this thread's blocks.
template <class Visit>
PYCNN_INLINE void for_each_block(Share share, Key key, Index size, Visit visit) {
  for (const Index block : share.of(ceil_div(size, kBlock))) {
    const Index first = block * kBlock;
    visit(RandomStreams(key, first), first, int(std::min<Index>(kBlock, size - first)));
  }
}

template <bool kNormal>
PYCNN_FLATTEN void random(Share share, const Key* key, Real* y, Index size,
                          const RandomScaling scaling) {
  for_each_block(share, *key, size, [&](const RandomStreams streams, Index first, int count) {
    Real numbers[1 + kNormal][kBlock];
    unroll<1 + kNormal>([&](auto number) {
      for (int i = 0; i < count; ++i)
        numbers[number][i] = streams.uniform<Real>(number, unsigned(first) + i);
    });
    for_lanes(count, [&](Lanes lanes, Index i) {
      Vec z = lanes.load(numbers[0] + i);
      if constexpr (kNormal) z = standard_normal<Real>(z, lanes.load(numbers[1] + i));
      lanes.store(y + first + i, scaling(z));
    });
  });
}

PYCNN_FLATTEN void random_integers(Share share, const Key* key, Index* y, Index size, Index low,
                                   Index last) {
  for_each_block(share, *key, size, [=](const RandomStreams streams, Index first, int count) {
    for (int i = 0; i < count; ++i) y[first + i] = streams.integer(unsigned(first) + i, low, last);
  });
}

EXPORT_KERNELS(KERNEL(draw), KERNEL(drop_out), KERNEL_AS("random_uniform", random<false>),
               KERNEL_AS("random_normal", random<true>), KERNEL(random_integers));

}  // namespace
}  // namespace VARIANT

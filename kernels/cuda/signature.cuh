// What the signatures of CUDA kernels add to those of both back ends: the 16-bit types.
#pragma once

#include "../common/signature.h"

namespace signature {

template <class Out>
constexpr void describe(Out& out, Tag<half>) {
  out.add('f'), out.add('2');
}

template <class Out>
constexpr void describe(Out& out, Tag<bfloat16>) {
  out.add('g'), out.add('2');
}

}  // namespace signature

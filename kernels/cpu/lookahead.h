// Memory that a kernel will need next, fetched into the second-level cache a few lines at a time
// between register tiles. Otherwise a kernel would wait for memory and compute by turns.
#pragma once

#include "simd.h"

namespace VARIANT {

class Lookahead {
 public:
  // Most urgent first. A new request replaces what is left of the last one of its kind.
  enum Kind { kWeights, kPlane, kInput, kGradient, kOutput, kSaved, kKinds = kSaved + 4 };

  // Asks for `runs` runs of `length` elements that start `stride` apart.
  template <class T>
  void request(Kind kind, const T* first, Index length, Index runs = 1, Index stride = 0) {
    constexpr Index kSize = sizeof(T);
    requests_[kind] = {reinterpret_cast<const std::byte*>(first), 0, length * kSize,
                       length > 0 ? runs : 0, stride * kSize};
    next_ = std::min<int>(next_, kind);
  }

  bool pending() const { return next_ < kKinds; }
  void fetch(Index lines);

 private:
  struct Request {
    const std::byte* run;
    Index done, length, runs, stride;
  };

  Request requests_[kKinds] = {};
  int next_ = kKinds;
};

}  // namespace VARIANT

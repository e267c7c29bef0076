// The register-tiled matrix product under every convolution and dense layer.
#pragma once

#include "activation.h"
#include "factors.h"
#include "lookahead.h"

namespace VARIANT {

// A panel of b is at most this many vectors wide, which leaves registers for several rows of sums.
constexpr int kPanelVectors = kVectorBytes == 64 ? 4 : 3;

// Takes the results straight from the registers: row i, biased and clamped, goes to element
// origin + places[i] of y. Beside a short sum, another pass would cost much.
struct Destination {
  Stored* y;
  Index origin;
  const Index* places;
  const Real* bias;
  Compiled<Clamp> clamp;
};

// c[i, j] = sum over k of a[rows[i] + steps[k]] * b[k, j], where each of these is a lane's factors.
// Tables address a, so it can be a matrix, its transpose, or the windows of an image in place.
// b is read in whole vectors, past `columns` if need be; c is written only up to `columns`.
template <class Factor>
struct Product {
  const Factor* a;
  const Index *rows, *steps;
  const Factor* b;
  Index b_stride;
  Real* c;
  Index c_stride;
  Index row_count, step_count, columns;
  bool accumulate = false;
  // For one vector of columns from several groups: column j reads a at picks[j] lanes further on.
  // A whole vector is read from each place.
  const Bits* picks = nullptr;
  // Only for Stored factors. c then only holds the partial sums of a long product.
  const Destination* destination = nullptr;
};

template <class Factor>
void multiply(const Product<Factor>& product, Lookahead& ahead);

// The table 0, stride, 2 * stride, ...
inline const Index* multiples(Scratch& scratch, Index count, Index stride) {
  Index* table = scratch.take<Index>(count);
  for (Index i = 0; i < count; ++i) table[i] = i * stride;
  return table;
}

}  // namespace VARIANT

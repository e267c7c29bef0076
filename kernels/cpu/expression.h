// Elementwise expressions, interpreted one op at a time over blocks that stay in the first-level
// cache. Choosing an op then costs little beside running it.
#pragma once

#include "maths.h"

#include "../common/elementwise.h"

namespace VARIANT {

// slots[result] = op(slots[args[0]], ...); pycnn/backends/cpu/expression.py assembles these.
struct Instruction {
  short op, result, args[3];
  Real number;
};

// The slots of an expression's results and inputs. Its temporaries follow them.
constexpr int kFirstInput = 4, kFirstTemporary = 12, kSlots = 76;

// The most elements in a block whose expression has temporaries.
constexpr Index kBlock = 1024;

// Where one operand of a block lies.
struct Rows {
  Real* first;
  Index stride;
  Index mask = -1;  // of a column's number; 0 for a constant, which is just one vector
};

// Room for any expression's temporaries over a block. The extra vector of each keeps them from all
// falling in the same sets of the cache.
constexpr Index kTemporarySize = kBlock + kLanes;
PYCNN_INLINE Real* take_temporaries(Scratch& scratch) {
  return scratch.take<Real>((kSlots - kFirstTemporary) * kTemporarySize);
}

// Runs the code on rows x columns elements. The caller fills in the slots before the temporaries.
void evaluate(const Instruction* code, Rows (&slots)[kSlots], Index rows, Index columns,
              Real* temporaries);

// Replaces each value with a function of it alone.
void evaluate_in_place(const Instruction* code, Real* values, Index count);

}  // namespace VARIANT

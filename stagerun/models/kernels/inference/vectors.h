// Vectors of the machine's own width, in the notation that GCC and Clang share.

// This pass of GCC puts all of a step's loads before its products, which then run out of registers.
#pragma GCC optimize("no-tree-ter")

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

// Inlined, a function's counts and flags are constants, so its sums stay in registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// The rows of the left operand that are multiplied at once. Their sums fill the registers of AVX2.
#define MOST_ROWS 6
#define WITH_ROWS(count, call) \
    switch (count) {           \
    case 1: call(1); break;    \
    case 2: call(2); break;    \
    case 3: call(3); break;    \
    case 4: call(4); break;    \
    case 5: call(5); break;    \
    default: call(6);          \
    }

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE floats splat(float value) { return value - (floats){0}; }

// From an array of fp32 or, if it is narrow, of bf16.
INLINE floats load(int narrow, const void *values, int64_t at) {
    if (!narrow) return *(const floats *)((const float *)values + at);
    return (floats)(__builtin_convertvector(*(const halves *)((const uint16_t *)values + at), words) << 16);
}

INLINE floats choose(integers mask, floats yes, floats no) {
    return (floats)((mask & (integers)yes) | (~mask & (integers)no));
}

INLINE float sum_of(floats vector) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += vector[lane];
    return sum;
}

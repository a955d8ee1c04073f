// Rotates each row in blocks, as hadamard.py does, and rounds it to bytes. In torch that takes six passes.

#include "vectors.h"

#define BLOCK 64
#define VECTORS (BLOCK / LANES)

typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

#ifdef __clang__
#define shuffled __builtin_shufflevector
#else
#define shuffled __builtin_shuffle
#endif

// The fast Walsh-Hadamard transform: first between the lanes of each vector, and then between the vectors.
INLINE void rotate(floats *block) {
    integers lanes;
    UNROLLED for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    UNROLLED for (int power = 0; power < __builtin_ctz(LANES); power++) {
        floats signs = choose((lanes & 1 << power) != 0, splat(-1), splat(1));
        UNROLLED for (int part = 0; part < VECTORS; part++)
            block[part] = shuffled(block[part], lanes ^ 1 << power) + signs * block[part];
    }
    UNROLLED for (int power = 0, stride = 1; power < __builtin_ctz(VECTORS); power++, stride *= 2)
        UNROLLED for (int part = 0; part < VECTORS; part++)
            if (!(part & stride)) {
                floats one = block[part], other = block[part + stride];
                block[part] = one + other, block[part + stride] = one - other;
            }
}

void quantize_rows(const void *input, uint8_t *output, float *scales, int64_t rows, int64_t columns,
                   int64_t narrow, int64_t levels, int64_t zero, int64_t threads) {
#pragma omp parallel num_threads(threads) if (threads > 1 && rows > 16)
    {
        float *rotated = malloc(4 * columns);
#pragma omp for schedule(static)
        for (int64_t row = 0; row < rows; row++) {
            // Without their signs, floats are ordered as their bits are, and NaN is the largest.
            integers tops = {0};
            for (int64_t start = 0; start < columns; start += BLOCK) {
                floats block[VECTORS];
                UNROLLED for (int part = 0; part < VECTORS; part++)
                    block[part] = load(narrow, input, row * columns + start + part * LANES);
                rotate(block);
                UNROLLED for (int part = 0; part < VECTORS; part++) {
                    integers sizes = (integers)block[part] & 0x7FFFFFFF;
                    tops = (integers)choose(sizes > tops, (floats)sizes, (floats)tops);
                    ((floats *)(rotated + start))[part] = block[part];
                }
            }
            union { int32_t bits; float value; } top = {.value = 1e-30f};
            for (int lane = 0; lane < LANES; lane++) top.bits = MAX(top.bits, tops[lane]);
            // With 128 added, converting rounds down and not towards zero.
            float factor = levels / top.value;
            for (int64_t at = 0; at < columns; at += LANES) {
                integers rounded = __builtin_convertvector(*(floats *)(rotated + at) * factor + 128.5f, integers);
                *(bytes *)(output + row * columns + at) = __builtin_convertvector(rounded + (int32_t)(zero - 128), bytes);
            }
            scales[row] = top.value / levels / sqrtf(BLOCK);
        }
        free(rotated);
    }
}

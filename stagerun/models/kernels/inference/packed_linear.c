// A few rows times a stack of quantized matrices. Three rows of a matrix are unpacked at a time, and stay in
// the L1 cache, so only the packed bytes cross from memory.

#include "vectors.h"

#define WEIGHT_ROWS 3
#define INPUT_ROWS 4

// A word holds eight values of 4 bits, whatever the machine's width.
typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef uint32_t eight_words __attribute__((vector_size(32)));

// Numbers in fp32, or in 1 or 2 bytes whose meanings a table has.
typedef struct {
    const void *numbers;
    const float *table;
    int64_t size;
} Part;

// All fields have 8 bytes, so that few_rows.py can pass them as one array.
typedef struct {
    Part values, scales, zeros, divisors;
    const float *input;
    const int32_t *ends;
    float *output;
    int64_t matrices, outputs, columns, row_bytes, group, bits, first_on_top, zero, to_fp16, to_bf16, threads;
} Call;

INLINE float number(Part part, int64_t at, float absent) {
    if (!part.numbers) return absent;
    if (part.size == 4) return ((const float *)part.numbers)[at];
    return part.table[part.size == 2 ? ((const uint16_t *)part.numbers)[at] : ((const uint8_t *)part.numbers)[at]];
}

// To the nearest, and a tie to the even one.
INLINE eight without_bits(eight x, int count) {
    eight_words bits = (eight_words)x;
    return (eight)((bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count << count);
}

INLINE eight rounded(const Call *call, eight x) {
    if (call->to_fp16) {
        // Below 2^-14, fp16 has steps of 2^-24, as fp32 has near 0.75.
        eight_words tiny = (eight_words)((x < 0x1p-14f) & (x > -0x1p-14f));
        x = (eight)((tiny & (eight_words)(x + 0.75f - 0.75f)) | (~tiny & (eight_words)without_bits(x, 13)));
    }
    return call->to_bf16 ? without_bits(x, 16) : x;
}

INLINE eight looked_up(const eight *table, eight_words codes) {
#ifdef __clang__
    eight found;
    UNROLLED for (int lane = 0; lane < 8; lane++) found[lane] = ((const float *)table)[codes[lane] & 15];
    return found;
#else
    return __builtin_shuffle(table[0], table[1], codes);
#endif
}

static void unpack(const Call *call, int64_t row, float *restrict plain) {
    const uint8_t *bytes = (const uint8_t *)call->values.numbers + row * call->row_bytes;
    const float *table = call->values.table;
    int64_t groups = (call->columns + call->group - 1) / call->group;
    eight_words shifts = (eight_words){0, 4, 8, 12, 16, 20, 24, 28} ^ (call->first_on_top ? 4 : 0);
    for (int64_t group = 0; group < groups; group++) {
        int64_t start = group * call->group, end = MIN(call->columns, start + call->group);
        float scale = number(call->scales, row * groups + group, 1) / number(call->divisors, row, 1);
        float zero = number(call->zeros, row * groups + group, call->zero);
        if (call->bits == 4) {
            eight weights[2];
            for (int half = 0; half < 2; half++) weights[half] = rounded(call, (((const eight *)table)[half] - zero) * scale);
            for (int64_t at = start; at < end; at += 8) {
                uint32_t word;
                memcpy(&word, bytes + at / 2, 4);
                *(eight *)(plain + at) = looked_up(weights, (word + (eight_words){0}) >> shifts);
            }
        } else {
            for (int64_t at = start; at < end; at += 8) {
                eight numbers;
                UNROLLED for (int lane = 0; lane < 8; lane++) numbers[lane] = table[bytes[at + lane]];
                *(eight *)(plain + at) = rounded(call, (numbers - zero) * scale);
            }
        }
    }
}

INLINE void multiply(int rows, const Call *call, const float *plain, int64_t row, int64_t first, int64_t count) {
    int64_t columns = call->columns;
    const float *input = call->input + row * columns;
    floats sums[INPUT_ROWS][WEIGHT_ROWS] = {0};
    for (int64_t at = 0; at < columns; at += LANES)
        UNROLLED for (int own = 0; own < rows; own++)
            UNROLLED for (int weight = 0; weight < WEIGHT_ROWS; weight++)
                sums[own][weight] += *(const floats *)(input + own * columns + at) * *(const floats *)(plain + weight * columns + at);
    UNROLLED for (int own = 0; own < rows; own++)
        UNROLLED for (int weight = 0; weight < WEIGHT_ROWS; weight++)
            if (weight < count) call->output[(row + own) * call->outputs + first + weight] = sum_of(sums[own][weight]);
}

// Each matrix takes the rows of the input up to its entry of `ends`. The columns are a multiple of 16.
void packed_linear(const Call *call) {
#pragma omp parallel num_threads(call->threads) if (call->threads > 1)
    {
        float *plain = calloc(WEIGHT_ROWS * call->columns, 4);
        for (int64_t matrix = 0; matrix < call->matrices; matrix++) {
            int64_t begin = matrix ? call->ends[matrix - 1] : 0, end = call->ends[matrix];
            if (begin == end) continue;
#pragma omp for schedule(static) nowait
            for (int64_t first = 0; first < call->outputs; first += WEIGHT_ROWS) {
                int64_t count = MIN(WEIGHT_ROWS, call->outputs - first), row = begin;
                for (int64_t own = 0; own < count; own++)
                    unpack(call, matrix * call->outputs + first + own, plain + own * call->columns);
                for (; row + INPUT_ROWS <= end; row += INPUT_ROWS) multiply(INPUT_ROWS, call, plain, row, first, count);
                for (; row < end; row++) multiply(1, call, plain, row, first, count);
            }
        }
        free(plain);
    }
}

// Causal attention over a paged cache of fp32 or bf16. Sums and the softmax are in fp32.

#include "vectors.h"

#define BLOCK 16
#define VECTORS (BLOCK / LANES)
// So many blocks of keys, or of a value's columns, go together. Their sums fill the registers.
#define TOGETHER (LANES == 16 ? 4 : 1)

typedef struct {
    int64_t first, count, slot, start;
} Tile;

// Tokens by heads by width. The strides count values.
typedef struct {
    const void *values;
    int64_t token_stride, head_stride;
} States;

// All fields have 8 bytes, so that attention.py can pass them as one array.
typedef struct {
    States query, key, value;
    void *keys;    // blocks by heads by key_width by BLOCK
    void *values;  // blocks by heads by BLOCK by value_width, which is rounded up to whole blocks
    const int64_t *table;
    const Tile *tiles;
    const float *sinks;
    float *output;
    int64_t tile_count, table_width, heads, key_heads, key_width, value_width, window, narrow, threads;
} Call;

INLINE int64_t whole_blocks(int64_t count) { return (count + BLOCK - 1) / BLOCK * BLOCK; }

INLINE float load_one(int narrow, const void *values, int64_t at) {
    if (!narrow) return ((const float *)values)[at];
    return (union { uint32_t bits; float value; }){(uint32_t)((const uint16_t *)values)[at] << 16}.value;
}

INLINE void copy_one(int narrow, void *to, int64_t at, const void *from, int64_t index) {
    if (narrow) ((uint16_t *)to)[at] = ((const uint16_t *)from)[index];
    else ((float *)to)[at] = ((const float *)from)[index];
}

// For x up to 0. It takes out the nearest power of two, and the rest is Taylor's series.
INLINE floats exponential(floats x) {
    floats shifted = x * 1.44269504f + 12582912.f, power = shifted - 12582912.f;
    floats r = x - power * 0.693359375f + power * 2.12194440e-4f;
    floats series = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * series)));
    return choose(x < -87.f, splat(0), series * (floats)(((words)shifted + 127) << 23));
}

// Turns the scores from `first` to `end` into weights, and the others into 0. Returns the weights' sum.
static float soften(float *scores, int64_t first, int64_t end, int64_t length, float cap, float sink) {
    if (cap)
        for (int64_t at = first; at < end; at++) scores[at] = cap * tanhf(scores[at] / cap);
    for (int64_t at = 0; at < first; at++) scores[at] = -INFINITY;
    for (int64_t at = end; at < length; at++) scores[at] = -INFINITY;
    floats *vectors = (floats *)scores, tops = splat(sink), sums = {0};
    for (int64_t at = 0; at < length / LANES; at++) tops = choose(vectors[at] > tops, vectors[at], tops);
    float top = sink;
    for (int lane = 0; lane < LANES; lane++) top = MAX(top, tops[lane]);
    for (int64_t at = 0; at < length / LANES; at++) sums += vectors[at] = exponential(vectors[at] - top);
    return sum_of(sums) + expf(sink - top);
}

// Scores against TOGETHER blocks of keys. It fetches the `next` blocks of keys, and these keys' `values`.
INLINE void score(int rows, int narrow, const float *queries, int64_t width, const char **keys, const char **next,
                  const char **values, float *scores, int64_t length) {
    floats sums[MOST_ROWS][TOGETHER * VECTORS] = {0};
    for (int64_t at = 0; at < width; at++)
        UNROLLED for (int part = 0; part < TOGETHER * VECTORS; part++) {
            // The blocks lie apart, so the hardware cannot guess them. With more rows, they are in its cache.
            if (rows < MOST_ROWS || TOGETHER == 1) {
                __builtin_prefetch(next[part / VECTORS] + at * BLOCK * (narrow ? 2 : 4), 0, 3);
                __builtin_prefetch(values[part / VECTORS] + at * BLOCK * (narrow ? 2 : 4), 0, 2);
            }
            floats key = load(narrow, keys[part / VECTORS], at * BLOCK + part % VECTORS * LANES);
            UNROLLED for (int row = 0; row < rows; row++) sums[row][part] += queries[row * width + at] * key;
        }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int part = 0; part < TOGETHER * VECTORS; part++) ((floats *)(scores + row * length))[part] = sums[row][part];
}

// The tile's queries that share a head of keys are numbered token by token. This does `rows` from `from`.
INLINE void attend(int rows, int narrow, const Call *call, Tile tile, int64_t head, int64_t from,
                   float scale, float cap, float *scratch) {
    int64_t sharers = call->heads / call->key_heads, width = call->key_width, size = narrow ? 2 : 4;
    int64_t stride = whole_blocks(call->value_width), window = call->window ? call->window : INT32_MAX;
    int64_t begin = MAX(0, tile.start + from / sharers + 1 - window) / BLOCK * BLOCK;
    int64_t count = tile.start + (from + rows - 1) / sharers + 1 - begin, last = whole_blocks(count) - 1;
    int64_t length = (last / (TOGETHER * BLOCK) + 1) * TOGETHER * BLOCK;
    const int64_t *blocks = call->table + tile.slot * call->table_width + begin / BLOCK;
    float *queries = scratch, *scores = scratch + MOST_ROWS * width, totals[MOST_ROWS], *outputs[MOST_ROWS];
#define PLACE(at) (blocks[(at) / BLOCK] * call->key_heads + head)

    for (int row = 0; row < rows; row++) {
        int64_t token = tile.first + (from + row) / sharers, own = head * sharers + (from + row) % sharers;
        int64_t start = token * call->query.token_stride + own * call->query.head_stride;
        for (int64_t at = 0; at < width; at++)
            queries[row * width + at] = scale * load_one(narrow, call->query.values, start + at);
        outputs[row] = call->output + (token * call->heads + own) * stride;
    }
    for (int64_t key = 0; key < length; key += TOGETHER * BLOCK) {
        const char *keys[TOGETHER], *next[TOGETHER], *values[TOGETHER];
        // Past the row's end, its last block stands in.
        for (int64_t part = 0, at = key; part < TOGETHER; part++, at += BLOCK) {
            keys[part] = (char *)call->keys + PLACE(MIN(at, last)) * width * BLOCK * size;
            next[part] = (char *)call->keys + PLACE(MIN(at + TOGETHER * BLOCK, last)) * width * BLOCK * size;
            values[part] = (char *)call->values + PLACE(MIN(at, last)) * stride * BLOCK * size;
        }
        score(rows, narrow, queries, width, keys, next, values, scores + key, length);
    }
    for (int row = 0; row < rows; row++) {
        int64_t end = tile.start + (from + row) / sharers + 1 - begin;
        float sink = call->sinks ? call->sinks[head * sharers + (from + row) % sharers] : -INFINITY;
        totals[row] = soften(scores + row * length, MAX(0, end - window), end, last + 1, cap, sink);
    }
    for (int64_t column = 0; column < stride; column += TOGETHER * BLOCK) {
        floats sums[MOST_ROWS][TOGETHER * VECTORS] = {0};
        // Past a value's end, its last vector stands in.
        int64_t parts[TOGETHER * VECTORS];
        for (int part = 0; part < TOGETHER * VECTORS; part++) parts[part] = MIN(column + part * LANES, stride - LANES);
        for (int64_t key = 0; key < count; key += BLOCK) {
            int64_t start = PLACE(key) * BLOCK * stride;
            // Past the row's end a block holds what its last user left, which may be NaN.
            for (int64_t at = key; at < MIN(count, key + BLOCK); at++, start += stride)
                UNROLLED for (int part = 0; part < TOGETHER * VECTORS; part++) {
                    floats value = load(narrow, call->values, start + parts[part]);
                    UNROLLED for (int row = 0; row < rows; row++) sums[row][part] += scores[row * length + at] * value;
                }
        }
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int part = 0; part < TOGETHER * VECTORS; part++)
                *(floats *)(outputs[row] + parts[part]) = sums[row][part] / totals[row];
    }
}

INLINE void store(int narrow, const Call *call, Tile tile, int64_t head) {
    int64_t stride = whole_blocks(call->value_width);
    for (int64_t token = tile.first, position = tile.start; token < tile.first + tile.count; token++, position++) {
        int64_t place = call->table[tile.slot * call->table_width + position / BLOCK] * call->key_heads + head;
        int64_t key = token * call->key.token_stride + head * call->key.head_stride;
        int64_t value = token * call->value.token_stride + head * call->value.head_stride;
        for (int64_t at = 0; at < call->key_width; at++)
            copy_one(narrow, call->keys, (place * call->key_width + at) * BLOCK + position % BLOCK, call->key.values, key + at);
        for (int64_t at = 0; at < call->value_width; at++)
            copy_one(narrow, call->values, (place * BLOCK + position % BLOCK) * stride + at, call->value.values, value + at);
    }
}

// Stores the new keys and values first, unless there are none. `cap` is 0 where scores have no cap.
void attention(const Call *call, double scale, double cap) {
    int64_t tiles = call->tile_count, jobs = tiles * call->key_heads, stores = call->key.values ? jobs : 0;
#pragma omp parallel num_threads(call->threads) if (call->threads > 1)
    {
        float *scratch = malloc(4 * MOST_ROWS * (call->key_width + (call->table_width + TOGETHER) * BLOCK));
#pragma omp for schedule(static)
        for (int64_t job = 0; job < stores; job++) {
            if (call->narrow) store(1, call, call->tiles[job % tiles], job / tiles);
            else store(0, call, call->tiles[job % tiles], job / tiles);
        }
        // A head at a time, so that a prefix that many rows share stays in the cache.
#pragma omp for schedule(dynamic)
        for (int64_t job = 0; job < jobs; job++) {
            Tile tile = call->tiles[job % tiles];
            // Those that only fill the array up have no tokens.
            int64_t queries = tile.count * (call->heads / call->key_heads);
            for (int64_t from = 0; from < queries; from += MOST_ROWS) {
#define NARROW(rows) attend(rows, 1, call, tile, job / tiles, from, scale, cap, scratch)
#define WIDE(rows) attend(rows, 0, call, tile, job / tiles, from, scale, cap, scratch)
                if (call->narrow) WITH_ROWS(queries - from, NARROW) else WITH_ROWS(queries - from, WIDE)
            }
        }
        free(scratch);
    }
}

// output = input @ weight.T in fp32, for a weight that panels.py has laid out.

#include "vectors.h"

#define PANEL (2 * LANES)
// So much of the input stays in the L2 cache while all the panels pass by.
#define INPUT_BYTES (288 * 1024)
#define LEAST_CHUNK 48

int64_t panel_width(void) { return PANEL; }

// Up to MOST_ROWS rows times one panel. Meanwhile it fetches `pace` bytes a column from `coming`.
typedef struct {
    const float *input;
    const char *panel, *coming;
    float *output;
    int64_t inputs, outputs, pace, width;
} Tile;

// A panel has fp32 or bf16. Of a HALF one, which has fp32, only the first vector matters.
enum { WIDE, NARROW, HALF };

INLINE void multiply(int rows, int kind, const Tile *tile) {
    const float *input = tile->input;
    const char *panel = tile->panel, *coming = tile->coming;
    int64_t inputs = tile->inputs, pace = tile->pace;
    floats sums[MOST_ROWS][2] = {0};
    for (int64_t column = 0; column < inputs; column++) {
        floats low, high;
        if (kind == NARROW) {
            // A word holds two bf16 weights, one of each half of the panel.
            words pairs = ((const words *)panel)[column];
            low = (floats)(pairs << 16), high = (floats)(pairs & 0xFFFF0000);
        } else {
            low = ((const floats *)panel)[2 * column], high = ((const floats *)panel)[2 * column + 1];
        }
        __builtin_prefetch(coming, 0, 2);
        coming += pace;
        UNROLLED for (int row = 0; row < rows; row++) {
            floats value = splat(input[row * inputs + column]);
            sums[row][0] += value * low;
            if (kind != HALF) sums[row][1] += value * high;
        }
    }
    floats last[MOST_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) {
        floats *place = tile->width == PANEL ? (floats *)(tile->output + row * tile->outputs) : last[row];
        place[0] = sums[row][0], place[1] = sums[row][1];
    }
    if (tile->width < PANEL)
        for (int row = 0; row < rows; row++) memcpy(tile->output + row * tile->outputs, last[row], 4 * tile->width);
}

// Inlined into the loops below, it would be left too few registers.
static __attribute__((noinline)) void multiply_any(int64_t rows, int64_t kind, const Tile *tile) {
#define OF_WIDE(rows) multiply(rows, WIDE, tile)
#define OF_NARROW(rows) multiply(rows, NARROW, tile)
#define OF_HALF(rows) multiply(rows, HALF, tile)
    if (kind == WIDE) WITH_ROWS(rows, OF_WIDE)
    else if (kind == NARROW) WITH_ROWS(rows, OF_NARROW)
    else WITH_ROWS(rows, OF_HALF)
}

void linear(const float *input, const char *panels, float *output, int64_t rows, int64_t inputs,
            int64_t outputs, int64_t narrow, int64_t threads) {
    int64_t column_bytes = PANEL * (narrow ? 2 : 4), panel_bytes = inputs * column_bytes;
    int64_t most = MAX(LEAST_CHUNK, INPUT_BYTES / (4 * inputs)), chunks = (rows + most - 1) / most;
    int64_t chunk = (rows + chunks * MOST_ROWS - 1) / (chunks * MOST_ROWS) * MOST_ROWS;
#pragma omp parallel num_threads(threads) if (threads > 1)
    for (int64_t first = 0; first < rows; first += chunk) {
        int64_t count = MIN(chunk, rows - first), tiles = (count + MOST_ROWS - 1) / MOST_ROWS;
        // While the tiles use one panel, they fetch the next from memory, each its share.
        int64_t pace = (column_bytes + tiles - 1) / tiles;
#pragma omp for schedule(static) nowait
        for (int64_t start = 0; start < outputs; start += PANEL) {
            const char *panel = panels + start / PANEL * panel_bytes;
            for (int64_t tile = 0, row = first; tile < tiles; tile++) {
                int64_t own = count / tiles + (tile < count % tiles);
                const char *coming = panel + panel_bytes + tile * pace * inputs;
                multiply_any(own, narrow ? NARROW : WIDE,
                             &(Tile){input + row * inputs, panel, coming, output + row * outputs + start,
                                     inputs, outputs, pace, MIN(PANEL, outputs - start)});
                row += own;
            }
        }
    }
}

// The same for a plain weight and a few rows. The two swap roles: the rows are laid out in `panels`.
void swapped_linear(const float *input, const float *weight, float *output, float *panels, int64_t rows,
                    int64_t inputs, int64_t outputs, int64_t threads) {
    int64_t count = (rows + PANEL - 1) / PANEL, pace = (4 * MOST_ROWS + count - 1) / count;
    for (int64_t row = 0; row < count * PANEL; row++)
        for (int64_t column = 0; column < inputs; column++)
            panels[(row / PANEL * inputs + column) * PANEL + row % PANEL] = row < rows ? input[row * inputs + column] : 0;
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1)
    for (int64_t start = 0; start < outputs; start += MOST_ROWS) {
        int64_t own = MIN(MOST_ROWS, outputs - start);
        const float *lines = weight + start * inputs;
        for (int64_t first = 0; first < rows; first += PANEL) {
            float sums[MOST_ROWS][PANEL];
            const char *coming = (const char *)(lines + MOST_ROWS * inputs) + first / PANEL * pace * inputs;
            multiply_any(own, rows - first > LANES ? WIDE : HALF,
                         &(Tile){lines, (const char *)(panels + first * inputs), coming, sums[0], inputs, PANEL, pace, PANEL});
            for (int64_t row = first; row < MIN(first + PANEL, rows); row++)
                for (int64_t line = 0; line < own; line++) output[row * outputs + start + line] = sums[line][row - first];
        }
    }
}

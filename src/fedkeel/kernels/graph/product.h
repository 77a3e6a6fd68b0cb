/* One matrix product for every layer. Its left factor is read through tables of offsets, so a convolution's
 * patches are never copied out. */

#pragma once

#include <string.h>

#include "../compiled/products.h"

#define STRIP (2 * LANES) /* columns are taken this many at a time, and rows are padded to a multiple of it */
#define TALLEST_TILE 6
#define DEPTH_AT_ONCE 256
#define EACH_ROW _Pragma("GCC unroll 6") for (int r = 0; r < m; r++)

/* Where each row or column starts: from a table, or without one at even steps. */
typedef struct {
    const int32_t *table;
    int64_t step;
} Offsets;

static inline int64_t offset(Offsets offsets, int64_t i) { return offsets.table ? offsets.table[i] : i * offsets.step; }
static inline Offsets every(int64_t step) { return (Offsets){0, step}; }
static inline Offsets listed(const int32_t *table) { return (Offsets){table, 0}; }
static inline int64_t whole_strips(int64_t columns) { return (columns + STRIP - 1) / STRIP * STRIP; }

/* out = a b, added to what out held if `keep`. Number (k, j) of b is at k b_row + j / STRIP b_strip + j % STRIP. */
typedef struct {
    float *out;
    Offsets out_rows;
    const float *a;
    Offsets a_rows, a_columns;
    const float *b;
    int64_t b_row, b_strip;
    int64_t rows, depth, columns, keep;
} Product;

TILE void product_tile(const Product *p, const int64_t *a_columns, const Vector *b, int64_t depth, int64_t i, int64_t j,
                       int m, int keep) {
    Vector sums[TALLEST_TILE][2] = {0};
    const float *a[TALLEST_TILE];
    EACH_ROW a[r] = p->a + offset(p->a_rows, i + r);
    for (int64_t k = 0; k < depth; k++) {
        const Vector low = b[2 * k], high = b[2 * k + 1];
        EACH_ROW sums[r][0] += a[r][a_columns[k]] * low, sums[r][1] += a[r][a_columns[k]] * high;
    }
    Vector *out[TALLEST_TILE];
    EACH_ROW out[r] = (Vector *)(p->out + offset(p->out_rows, i + r) + j);
    if (keep) EACH_ROW out[r][0] += sums[r][0], out[r][1] += sums[r][1];
    else EACH_ROW out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}

TUNED __attribute__((noinline)) static void product(Product p) {
    int64_t a_columns[DEPTH_AT_ONCE];
    _Alignas(64) Vector packed[2 * DEPTH_AT_ONCE];
    const int64_t parts = (p.depth + DEPTH_AT_ONCE - 1) / DEPTH_AT_ONCE, part = (p.depth + parts - 1) / parts;
    for (int64_t first = 0; first < p.depth; first += part) {
        const int64_t depth = p.depth - first < part ? p.depth - first : part;
        const int keep = p.keep || first;
        for (int64_t k = 0; k < depth; k++) a_columns[k] = offset(p.a_columns, first + k);
        for (int64_t j = 0; j < p.columns; j += STRIP) {
            const float *strip = p.b + j / STRIP * p.b_strip + first * p.b_row;
            /* Rows that lie far apart would crowd each other out of the first-level cache. */
            for (int64_t k = 0; p.b_row != STRIP && k < depth; k++)
                for (int half = 0; half < 2; half++) packed[2 * k + half] = ((const Vector *)(strip + k * p.b_row))[half];
            const Vector *b = p.b_row == STRIP ? (const Vector *)strip : packed;
            int64_t i = 0;
            for (; p.rows - i > 10 || p.rows - i == 6; i += 6) product_tile(&p, a_columns, b, depth, i, j, 6, keep);
            /* Seven to ten rows go in two halves, because a tile of few rows leaves the multipliers idle. */
            for (int64_t m; i < p.rows; i += m) {
                m = p.rows - i > 6 ? (p.rows - i) / 2 : p.rows - i;
#define TILE_OF(rows) if (m == rows) product_tile(&p, a_columns, b, depth, i, j, rows, keep)
                TILE_OF(1); TILE_OF(2); TILE_OF(3); TILE_OF(4); TILE_OF(5);
#undef TILE_OF
            }
        }
    }
}

/* Two small matrix products, tiled for sixteen vector registers.
 *
 * Every matrix has rows that start on a vector boundary and are padded with zeros to a whole number of
 * vectors, so neither product needs code for a ragged edge. */

#pragma once

#include <stdint.h>

#ifndef LANES
#define LANES 8
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef float Octet __attribute__((vector_size(32)));
typedef int32_t OctetPlaces __attribute__((vector_size(32)));
typedef float Quad __attribute__((vector_size(16)));

#ifndef INSTRUCTIONS
#define INSTRUCTIONS "avx2,fma"
#endif
/* The device runtime is PORTABLE: it takes whatever instructions its compiler was told of. */
#if defined(__x86_64__) && !defined(PORTABLE)
#define TUNED __attribute__((target(INSTRUCTIONS)))
#else
#define TUNED
#endif
/* Inlining makes a tile's size a constant, which lets its sums live in registers. */
#define TILE TUNED static inline __attribute__((always_inline))
/* One copy of a large function builds faster, and its loops get all the registers. */
#if defined(__clang__)
#define NOT_INLINED __attribute__((noinline))
#else
#define NOT_INLINED __attribute__((noinline, noclone))
#endif
/* Otherwise the compiler works an address out again at each use, or keeps one for each vector on the stack. */
#define KEEP_IN_REGISTER(pointer) __asm__("" : "+r"(pointer))
#define UNROLLED _Pragma("GCC unroll 4")
#define ALL _Pragma("GCC unroll 12")

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (OctetPlaces){__VA_ARGS__})
#endif

typedef struct {
    float *at;
    int64_t stride; /* floats from one row to the next */
} Matrix;

/* A matrix that is read one number at a time, so that it can be transposed or constant. */
typedef struct {
    const float *at;
    int64_t row_step, column_step;
} Factors;

static inline Matrix from_row(Matrix m, int64_t row) { return (Matrix){m.at + row * m.stride, m.stride}; }
static inline Factors by_rows(Matrix m) { return (Factors){m.at, m.stride, 1}; }
static inline Factors by_columns(Matrix m) { return (Factors){m.at, 1, m.stride}; }
static inline Factors factors_from(Factors f, int64_t row, int64_t column) {
    return (Factors){f.at + row * f.row_step + column * f.column_step, f.row_step, f.column_step};
}

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t whole_vectors(int64_t floats) { return (floats + LANES - 1) / LANES * LANES; }

/* Into the second-level cache, so that it displaces nothing that is in use. */
TILE void prefetch(const void *memory, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)memory + at, 0, 2);
}

TILE Vector *vector_at(Matrix m, int64_t row, int64_t column) {
    return (Vector *)(m.at + row * m.stride + column);
}

TILE Vector where(Integers condition, Vector chosen, Vector otherwise) {
    return (Vector)((condition & (Integers)chosen) | (~condition & (Integers)otherwise));
}

#if LANES == 4
TILE float sum_of_lanes(Vector v) { return (v[0] + v[2]) + (v[1] + v[3]); }
#else
/* Eight numbers with the same sum. */
TILE Octet folded(Vector v) {
#if LANES == 8
    return v;
#else
    const union { Vector whole; Octet halves[2]; } parts = {v};
    return parts.halves[0] + parts.halves[1];
#endif
}

TILE float sum_of_lanes(Vector v) {
    const Octet o = folded(v);
    return ((o[0] + o[4]) + (o[1] + o[5])) + ((o[2] + o[6]) + (o[3] + o[7]));
}

TILE Octet add_neighbours(Octet a, Octet b) {
    return SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}
#endif

TILE float sum_of(const float *numbers, int64_t count) {
    Vector sums = {0};
    float rest = 0;
    for (; count >= LANES; count -= LANES, numbers += LANES) sums += *(const Vector *)numbers;
    while (count) rest += numbers[--count];
    return sum_of_lanes(sums) + rest;
}

TILE void dot_tile(Matrix out, Matrix a, Matrix b, int64_t i, int64_t j, int m, int n, int keep) {
    Vector sums[3][4] = {0};
    for (int64_t at = 0; at < a.stride; at += LANES) {
        Vector left[3];
        UNROLLED for (int r = 0; r < m; r++) left[r] = *vector_at(a, i + r, at);
        UNROLLED for (int c = 0; c < n; c++) {
            Vector right = *vector_at(b, j + c, at);
            UNROLLED for (int r = 0; r < m; r++) sums[r][c] += left[r] * right;
        }
    }
    UNROLLED for (int r = 0; r < m; r++) {
#if LANES == 4
        Quad totals = {sum_of_lanes(sums[r][0]), sum_of_lanes(sums[r][1]), sum_of_lanes(sums[r][2]), sum_of_lanes(sums[r][3])};
#else
        const Octet v = add_neighbours(add_neighbours(folded(sums[r][0]), folded(sums[r][1])),
                                       add_neighbours(folded(sums[r][2]), folded(sums[r][3])));
        Quad totals = (Quad){v[0], v[1], v[2], v[3]} + (Quad){v[4], v[5], v[6], v[7]};
#endif
        float *row = out.at + (i + r) * out.stride + j;
        UNROLLED for (int c = 0; c < n; c++) row[c] = keep ? row[c] + totals[c] : totals[c];
    }
}

TILE void dot_column(Matrix out, Matrix a, Matrix b, int64_t rows, int64_t j, int n, int keep) {
    int64_t i = 0;
    /* Four rows go as two and two, because a tile of one row leaves the multipliers half idle. */
    for (; rows - i >= 3 && rows - i != 4; i += 3) dot_tile(out, a, b, i, j, 3, n, keep);
    for (; rows - i >= 2; i += 2) dot_tile(out, a, b, i, j, 2, n, keep);
    if (i < rows) dot_tile(out, a, b, i, j, 1, n, keep);
}

/* out = a b^T, added to what out held if `keep`. a and b have the same stride. */
TUNED NOT_INLINED static void dots(Matrix out, Matrix a, Matrix b, int64_t rows, int64_t columns, int keep) {
    /* A panel of a's rows stays in the second-level cache while all of b passes over it. */
    const int64_t panel_floats = 50000, panel = rows * a.stride <= panel_floats ? rows : 12 * (1 + panel_floats / (12 * a.stride));
    for (int64_t i = 0; i < rows; i += panel) {
        const Matrix some_out = from_row(out, i), some = from_row(a, i);
        int64_t j = 0, count = least(panel, rows - i);
        for (; columns - j >= 4; j += 4) dot_column(some_out, some, b, count, j, 4, keep);
        for (; columns - j >= 2; j += 2) dot_column(some_out, some, b, count, j, 2, keep);
        if (j < columns) dot_column(some_out, some, b, count, j, 1, keep);
    }
}

/* out = retained out + drift + scale a b, where a has `depth` columns and drift may be absent. */
typedef struct {
    Matrix out, drift, b;
    Factors a;
    int64_t rows, depth;
    float retained, scale;
    const uint8_t *chosen; /* which rows of out, drift and a those are, or NULL for the first ones */
} Blend;

/* Up to four rows of a product, from the column where the next tile starts. */
typedef struct {
    float *out[4];
    const float *a[4], *b;
    int64_t drift_at[4]; /* from out */
} Cursor;

TILE void blend_tile(const Blend job, Cursor *at, int m, int n) {
    Vector sums[4][3] = {0};
    /* A new out is seldom in the cache. */
    if (job.retained == 0) UNROLLED for (int r = 0; r < m; r++) prefetch(at->out[r] + n * LANES, n * sizeof(Vector));
    const float *b = at->b;
    for (int64_t k = 0, left = job.depth; left; left--, k += job.a.column_step, b += job.b.stride) {
        Vector right[3];
        UNROLLED for (int c = 0; c < n; c++) right[c] = ((const Vector *)b)[c];
        UNROLLED for (int r = 0; r < m; r++) UNROLLED for (int c = 0; c < n; c++) sums[r][c] += at->a[r][k] * right[c];
    }
    UNROLLED for (int r = 0; r < m; r++) KEEP_IN_REGISTER(at->out[r]);
#define EACH(statement) \
    UNROLLED for (int r = 0; r < m; r++) UNROLLED for (int c = 0; c < n; c++) { \
        Vector *target = (Vector *)at->out[r] + c; \
        statement; \
    }
    /* What out held is not even read when none of it is kept, for it may be NaN. */
    if (job.drift.at) EACH(*target = job.retained * *target + (((Vector *)(at->out[r] + at->drift_at[r]))[c] + job.scale * sums[r][c]))
    else if (job.retained == 1) EACH(*target += job.scale * sums[r][c])
    else if (job.retained == 0) EACH(*target = job.scale * sums[r][c])
    else EACH(*target = job.retained * *target + job.scale * sums[r][c])
#undef EACH
    UNROLLED for (int r = 0; r < m; r++) at->out[r] += n * LANES;
    at->b += n * LANES;
}

TILE void blend_row(const Blend job, int64_t i, int64_t j, int64_t end, int m) {
    Cursor at = {.b = job.b.at + j};
    UNROLLED for (int r = 0; r < m; r++) {
        const int64_t row = job.chosen ? job.chosen[i + r] : i + r;
        at.out[r] = from_row(job.out, row).at + j;
        at.a[r] = factors_from(job.a, row, 0).at;
        at.drift_at[r] = job.drift.at ? from_row(job.drift, row).at + j - at.out[r] : 0;
    }
    int64_t vectors = (end - j) / LANES;
    for (; vectors >= 3 && vectors != 4; vectors -= 3) blend_tile(job, &at, m, 3);
    for (; vectors >= 2; vectors -= 2) blend_tile(job, &at, m, 2);
    if (vectors) blend_tile(job, &at, m, 1);
}

TUNED NOT_INLINED static void blend(Blend job) {
    /* A panel of b's columns stays in the first-level cache while every row of out passes over it. */
    const int64_t panel_floats = 5000, tile_width = 3 * LANES;
    const int64_t panel = tile_width * (1 + panel_floats / (tile_width * (job.depth + 1)));
    for (int64_t j = 0; j < job.out.stride; j += panel) {
        int64_t i = 0, end = j + panel < job.out.stride ? j + panel : job.out.stride;
        for (; job.rows - i >= 4 && job.rows - i != 6; i += 4) blend_row(job, i, j, end, 4);
        for (; job.rows - i >= 3; i += 3) blend_row(job, i, j, end, 3);
        for (; i < job.rows; i++) blend_row(job, i, j, end, 1);
    }
}

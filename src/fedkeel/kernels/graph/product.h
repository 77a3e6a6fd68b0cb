/* The instructions of products.py. A strip is two vectors of columns. */

#pragma once

#include <stdint.h>
#include <string.h>

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

#define LANES ((int64_t)(VECTOR_BYTES / sizeof(REAL)))
#define STRIP (2 * LANES)
#define TALLEST_TILE 6
#define ROWS_AT_ONCE 96
#define DEPTH_AT_ONCE (8192 / VECTOR_BYTES) /* so much of a strip fills half the first-level cache */
#define EACH_ROW _Pragma("GCC unroll 6") for (int r = 0; r < m; r++)
#define EACH_VECTOR _Pragma("GCC unroll 2") for (int v = 0; v < n; v++)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
/* Inlining makes a tile's size a constant, which lets its sums live in registers. */
#define TILE static inline __attribute__((always_inline))

typedef REAL Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(REAL)), may_alias));
typedef REAL Quad __attribute__((vector_size(4 * sizeof(REAL)), aligned(sizeof(REAL)), may_alias));

typedef struct {
    REAL *out;
    const REAL *a, *b;
    const int32_t *out_rows, *a_rows, *a_depths, *b_depths;
} Operands;

typedef struct {
    int64_t rows, depth, columns, strips, strip_step, out_step, a_step, b_step; /* the last three are from group to group */
    int64_t copies_a; /* whether its rows are neighbours, while its columns would crowd each other out of the cache */
} Sizes;

/* Four rows of four numbers become four columns. */
TILE void transpose_quads(REAL *out, int64_t out_step, const REAL *in, int64_t in_step) {
    const Quad a = *(Quad *)in, b = *(Quad *)(in + in_step), c = *(Quad *)(in + 2 * in_step), d = *(Quad *)(in + 3 * in_step);
    const Quad e = {a[0], b[0], a[1], b[1]}, f = {a[2], b[2], a[3], b[3]};
    const Quad g = {c[0], d[0], c[1], d[1]}, h = {c[2], d[2], c[3], d[3]};
    *(Quad *)out = (Quad){e[0], e[1], g[0], g[1]};
    *(Quad *)(out + out_step) = (Quad){e[2], e[3], g[2], g[3]};
    *(Quad *)(out + 2 * out_step) = (Quad){f[0], f[1], h[0], h[1]};
    *(Quad *)(out + 3 * out_step) = (Quad){f[2], f[3], h[2], h[3]};
}

/* A matrix becomes [groups, strips, depth, STRIP], padded with zeros. A part is one strip of one group. */
void pack(void *const *p, const int64_t *numbers, int64_t begin, int64_t end) {
    const int64_t depth = numbers[1], columns = numbers[2], group_step = numbers[3], column_step = numbers[4];
    const int64_t strips = (columns + STRIP - 1) / STRIP, few = column_step == 1 ? 16 : depth;
    const int32_t *depths = p[2];
    /* Rows that lie along memory are taken a few at a time, so that each is read straight through. */
    for (int64_t first = 0; first < depth; first += few)
        for (int64_t part = begin, group = begin / strips, strip = begin % strips; part < end; part++) {
            const int64_t width = LEAST(STRIP, columns - strip * STRIP), last = LEAST(depth, first + few);
            const REAL *in = (REAL *)p[1] + group * group_step + strip * STRIP * column_step;
            if (++strip == strips) strip = 0, group++;
            for (int64_t k = first; k < last;) {
                REAL *out = (REAL *)p[0] + (part * depth + k) * STRIP;
                const REAL *row = in + depths[k];
                if (column_step == 1 && width == STRIP) {
                    memcpy(out, row, STRIP * sizeof(REAL));
                    k++;
                    continue;
                }
                int64_t count = 1, j = 0;
                while (count < 4 && k + count < last && depths[k + count] == depths[k] + count) count++;
                if (width < STRIP) for (int64_t i = 0; i < 2 * count; i++) ((Vector *)out)[i] = (Vector){0};
                for (; count == 4 && j + 4 <= width; j += 4) transpose_quads(out + j, STRIP, row + j * column_step, column_step);
                for (; j < width; j++)
                    for (int64_t i = 0; i < count; i++) out[i * STRIP + j] = row[j * column_step + i];
                k += count;
            }
        }
}

/* m rows by n vectors, of which `width` columns exist. With `keep` it adds to what is there. */
TILE void product_tile(const Operands *o, int64_t i, int64_t depth, int64_t width, int keep, int m, int n) {
    Vector sums[TALLEST_TILE][2] = {0};
    const REAL *a[TALLEST_TILE], *b = o->b;
    const int32_t *a_depths = o->a_depths, *b_depths = o->b_depths;
    EACH_ROW a[r] = o->a + o->a_rows[i + r];
    for (int64_t k = 0; k < depth; k++) {
        const int64_t at = a_depths[k];
        Vector right[2];
        EACH_VECTOR right[v] = ((const Vector *)(b + b_depths[k]))[v];
        EACH_ROW EACH_VECTOR sums[r][v] += a[r][at] * right[v];
    }
    if (width == n * LANES) {
        EACH_ROW {
            Vector *out = (Vector *)(o->out + o->out_rows[i + r]);
            if (keep) EACH_VECTOR out[v] += sums[r][v];
            else EACH_VECTOR out[v] = sums[r][v];
        }
        return;
    }
    Vector spilled[TALLEST_TILE][2];
    EACH_ROW EACH_VECTOR spilled[r][v] = sums[r][v];
    _Pragma("GCC unroll 1") for (int r = 0; r < m; r++) {
        REAL *out = o->out + o->out_rows[i + r];
        const REAL *sum = (REAL *)spilled[r];
        _Pragma("GCC unroll 1") for (int64_t j = 0; j < width; j++) {
            out[j] = keep ? out[j] + sum[j] : sum[j];
            __asm__(""); /* a call to memcpy would cost more than these few numbers */
        }
    }
}

static __attribute__((noinline)) void product_strip(const Operands *o, int64_t end, int64_t depth, int64_t width, int keep) {
    for (int64_t i = 0, m; i < end; i += m) {
        /* The tiles are as even as can be, because one of few rows leaves the multipliers idle. */
        const uint32_t left = end - i, tiles = (left + TALLEST_TILE - 1) / TALLEST_TILE;
        m = left > 30 ? TALLEST_TILE : (left + tiles - 1) / tiles;
#define TILE_OF(rows) \
    case rows: \
        if (width > LANES) product_tile(o, i, depth, width, keep, rows, 2); \
        else product_tile(o, i, depth, width, keep, rows, 1); \
        break
        switch (m) { TILE_OF(1); TILE_OF(2); TILE_OF(3); TILE_OF(4); TILE_OF(5); TILE_OF(6); }
#undef TILE_OF
    }
}

/* A piece of the left factor, with the numbers of each tile side by side. */
typedef struct {
    REAL numbers[ROWS_AT_ONCE * DEPTH_AT_ONCE];
    int32_t rows[ROWS_AT_ONCE], depths[DEPTH_AT_ONCE];
} Panel;

static void copy_panel(Panel *panel, Operands *o, int64_t rows, int64_t depth) {
    const int64_t whole = rows - rows % TALLEST_TILE;
    for (int64_t i = 0; i < rows; i++) panel->rows[i] = (i - i % TALLEST_TILE) * depth + i % TALLEST_TILE;
    for (int64_t k = 0; k < depth; k++) {
        const REAL *in = o->a + o->a_rows[0] + o->a_depths[k];
        REAL *out = panel->numbers + (panel->depths[k] = k * TALLEST_TILE);
        for (int64_t i = 0; i < whole; i += TALLEST_TILE) memcpy(out + i * depth, in + i, TALLEST_TILE * sizeof(REAL));
        for (int64_t i = whole; i < rows; i++) out[panel->rows[i]] = in[i];
    }
    o->a = panel->numbers, o->a_rows = panel->rows, o->a_depths = panel->depths;
}

/* A part is one strip of some rows of one group. Each number's sum has the same order however parts are shared out. */
void product(void *const *p, const int64_t *numbers, int64_t begin, int64_t end) {
    const Sizes s = *(const Sizes *)numbers;
    Panel panel;
    const int64_t blocks = (s.rows + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
    const int64_t pieces = (s.depth + DEPTH_AT_ONCE - 1) / DEPTH_AT_ONCE, piece = (s.depth + pieces - 1) / pieces;
    for (int64_t part = begin, last; part < end; part = last) {
        const int64_t line = part / s.strips, group = line / blocks, top = line % blocks * ROWS_AT_ONCE;
        last = LEAST(end, (line + 1) * s.strips);
        for (int64_t k = 0; k < s.depth; k += piece) {
            const int64_t rows = LEAST(ROWS_AT_ONCE, s.rows - top), depth = LEAST(piece, s.depth - k);
            Operands o = {0, (REAL *)p[1] + group * s.a_step, 0, (int32_t *)p[3] + top, (int32_t *)p[4] + top,
                          (int32_t *)p[5] + k, (int32_t *)p[6] + k};
            if (s.copies_a) copy_panel(&panel, &o, rows, depth);
            for (int64_t strip = part - line * s.strips; strip < last - line * s.strips; strip++) {
                o.out = (REAL *)p[0] + group * s.out_step + strip * STRIP;
                o.b = (REAL *)p[2] + group * s.b_step + strip * s.strip_step;
                product_strip(&o, rows, depth, LEAST(STRIP, s.columns - strip * STRIP), k > 0);
            }
        }
    }
}

TILE void channel_tile(const Operands *o, int64_t i, int64_t j, int64_t depth, int keep, int m) {
    Vector sums[TALLEST_TILE] = {0};
    const REAL *a[TALLEST_TILE];
    EACH_ROW a[r] = o->a + o->a_rows[i + r] + j;
    for (int64_t k = 0; k < depth; k++) {
        const Vector right = *(const Vector *)(o->b + o->b_depths[k] + j);
        EACH_ROW sums[r] += *(const Vector *)(a[r] + o->a_depths[k]) * right;
    }
    EACH_ROW {
        Vector *out = (Vector *)(o->out + o->out_rows[i + r] + j);
        if (keep) *out += sums[r];
        else *out = sums[r];
    }
}

/* Both factors have the columns, as in a depthwise convolution. There is one group, and a part is some rows. */
void channel_product(void *const *p, const int64_t *numbers, int64_t begin, int64_t end) {
    const Sizes s = *(const Sizes *)numbers;
    const int64_t whole = s.columns / LANES * LANES, bottom = LEAST(s.rows, end * ROWS_AT_ONCE), piece = 64;
    for (int64_t k = 0; k < s.depth; k += piece) {
        const Operands o = {p[0], p[1], p[2], p[3], p[4], (int32_t *)p[5] + k, (int32_t *)p[6] + k};
        const int64_t depth = LEAST(piece, s.depth - k);
        for (int64_t i = begin * ROWS_AT_ONCE, m; i < bottom; i += m) {
            m = bottom - i >= 6 ? 6 : bottom - i >= 3 ? 3 : 1;
            for (int64_t j = 0; j < whole; j += LANES) {
                if (m == 6) channel_tile(&o, i, j, depth, k > 0, 6);
                else if (m == 3) channel_tile(&o, i, j, depth, k > 0, 3);
                else channel_tile(&o, i, j, depth, k > 0, 1);
            }
            for (int64_t r = i; r < i + m; r++)
                for (int64_t j = whole; j < s.columns; j++) {
                    REAL sum = k ? o.out[o.out_rows[r] + j] : 0;
                    for (int64_t at = 0; at < depth; at++) sum += o.a[o.a_rows[r] + o.a_depths[at] + j] * o.b[o.b_depths[at] + j];
                    o.out[o.out_rows[r] + j] = sum;
                }
        }
    }
}

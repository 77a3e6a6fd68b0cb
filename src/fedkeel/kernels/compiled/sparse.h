/* The product of `blend` for a left factor that is mostly zeros, as the deltas behind a ReLU are. */

#pragma once

#include <string.h>

#include "products.h"

/* In vectors. Twelve leave a register for the factor, and eight of the wider ones fill the first-level cache. */
#define WIDEST_STRIP (LANES == 8 ? 12 : 8)
#define FEWEST_SPARSE_COLUMNS 128 /* so that no strip is more than four vectors narrower than that */
#define FEWEST_SPARSE_TERMS 8
#define LISTED_ROWS 64
#define LISTED_DEPTH 80

typedef struct __attribute__((may_alias)) {
    float factor;
    int32_t offset; /* of the row of b that it multiplies */
} Term;

/* Adds a term to a list unless it is zero, with no branch to mispredict. `next` is written either way. */
TILE Term *listed(Term *next, const float *factor, int32_t offset) {
    uint32_t bits;
    memcpy(&bits, factor, sizeof bits);
    memcpy(&next->factor, &bits, sizeof bits);
    next->offset = offset;
    return next + (bits << 1 != 0);
}

TILE void sparse_strip(const Blend *job, const Term *term, const Term *end, int64_t nth, int64_t j, int n) {
    const int64_t i = job->chosen[nth];
    Vector sums[WIDEST_STRIP] = {0};
    /* A new out is seldom in the cache, and this strip takes about as long as fetching one. */
    for (int c = 0; job->retained == 0 && c <= n * LANES; c += 16) __builtin_prefetch(from_row(job->out, job->chosen[least(nth + 2, job->rows - 1)]).at + j + c, 1);
    for (const float *strip = job->b.at + j; term < end; term++) {
        const Vector *right = (const Vector *)(strip + term->offset);
        KEEP_IN_REGISTER(right);
        ALL for (int c = 0; c < n; c++) sums[c] += term->factor * right[c];
    }
    Vector *target = vector_at(job->out, i, j);
    const Vector *drift = job->drift.at ? vector_at(job->drift, i, j) : 0;
    const float retained = job->retained, scale = job->scale;
#define EACH(statement) ALL for (int c = 0; c < n; c++) statement
    if (drift) EACH(target[c] = retained * target[c] + (drift[c] + scale * sums[c]));
    else if (retained == 0) EACH(target[c] = scale * sums[c]);
    else EACH(target[c] = retained * target[c] + scale * sums[c]);
#undef EACH
}

/* A strip of b stays in the first-level cache while every row passes over it. Strips are of about equal width,
 * since a narrow one would leave the multipliers waiting for each other. */
TUNED NOT_INLINED static void sparse_rows(const Blend copy, Term *const *begins) {
    const Blend *job = &copy; /* which no store can change, so its fields stay in registers */
    int64_t vectors = job->out.stride / LANES, strips = (vectors + WIDEST_STRIP - 1) / WIDEST_STRIP;
    for (int64_t j = 0, n; strips; strips--, vectors -= n, j += n * LANES) {
        n = vectors / strips;
#define NARROWER_BY(less) \
    if (n == WIDEST_STRIP - less) \
        for (int64_t i = 0; i < job->rows; i++) sparse_strip(job, begins[i], begins[i + 1], i, j, WIDEST_STRIP - less)
        NARROWER_BY(0); NARROWER_BY(1); NARROWER_BY(2); NARROWER_BY(3); NARROWER_BY(4);
#undef NARROWER_BY
    }
}

/* Whether enough of the factors are zero to repay listing the rest. Counting along memory takes whole vectors. */
TUNED static int is_sparse(const Blend *job) {
    const Factors a = job->a;
    const int along_rows = a.column_step == 1;
    if (!along_rows && a.row_step != 1) return 0;
    const int64_t lines = along_rows ? job->rows : job->depth, length = along_rows ? job->depth : job->rows;
    Integers negated = {0};
    for (int64_t line = 0; line < lines; line++) {
        const float *at = a.at + line * (along_rows ? a.row_step : a.column_step);
        for (int64_t i = 0; i + LANES <= length; i += LANES) negated += *(const Vector *)(at + i) != 0;
    }
    int64_t nonzero = 0;
    for (int i = 0; i < LANES; i++) nonzero -= negated[i];
    return 10 * nonzero < 9 * lines * (length / LANES * LANES);
}

/* For at most LISTED_ROWS by LISTED_DEPTH factors. Many a unit is nearly always on or nearly always off, so each row
 * goes its own way. A listed term costs about 1.6 times a dense one, and each list three terms more. */
TUNED static void sparse_part(const Blend *job) {
    Term terms[LISTED_ROWS * LISTED_DEPTH], *begins[LISTED_ROWS + 1] = {terms};
    uint8_t sparse_ones[LISTED_ROWS], dense_ones[LISTED_ROWS];
    Blend sparse = *job, dense = *job;
    sparse.chosen = sparse_ones, dense.chosen = dense_ones;
    sparse.rows = dense.rows = 0;
    const Factors a = job->a;
    const int64_t depth = job->depth, stride = job->b.stride;
    const int only_adds = job->retained == 1 && !job->drift.at;
    for (int64_t i = 0; i < job->rows; i++) {
        Term *begin = begins[sparse.rows], *end = begin;
        UNROLLED for (int64_t k = 0; k < depth; k++) end = listed(end, factors_from(a, i, k).at, k * stride);
        const int is_dense = 16 * (end - begin) > 10 * (depth - 3);
        sparse_ones[sparse.rows] = dense_ones[dense.rows] = i;
        begins[sparse.rows + 1] = end;
        dense.rows += is_dense;
        sparse.rows += !is_dense & !(only_adds & (end == begin));
    }
    sparse_rows(sparse, begins);
    blend(dense);
}

/* It takes the dense way where listing the terms would cost more than it saves. */
TUNED NOT_INLINED static void sparse_blend(Blend job) {
    if (job.depth < FEWEST_SPARSE_TERMS || job.out.stride < FEWEST_SPARSE_COLUMNS) {
        blend(job);
        return;
    }
    const int64_t parts = (job.depth + LISTED_DEPTH - 1) / LISTED_DEPTH;
    for (int64_t i = 0; i < job.rows; i += LISTED_ROWS)
        for (int64_t p = 0, k = 0, depth; p < parts; p++, k += depth) {
            depth = (job.depth - k) / (parts - p);
            const Matrix drift = job.drift.at && !p ? from_row(job.drift, i) : (Matrix){0};
            const Blend part = {from_row(job.out, i), drift, from_row(job.b, k), factors_from(job.a, i, k),
                                least(LISTED_ROWS, job.rows - i), depth, p ? 1 : job.retained, job.scale};
            if (is_sparse(&part)) sparse_part(&part);
            else blend(part);
        }
}

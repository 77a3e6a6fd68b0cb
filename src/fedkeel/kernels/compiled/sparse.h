/* The product of `blend` for a left factor that is mostly zeros, as the deltas behind a ReLU are. */

#pragma once

#include <string.h>

#include "products.h"

/* In vectors. Twelve leave a register for the factor, and eight of the wider ones fill the first-level cache. */
#define WIDEST_STRIP (LANES == 8 ? 12 : 8)
#define FEWEST_SPARSE_COLUMNS 128 /* so that no strip is more than four vectors narrower than that */
#define FEWEST_SPARSE_TERMS 24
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

TILE void sparse_strip(const Blend *job, const Term *term, const Term *end, int64_t i, int64_t j, int n) {
    Vector sums[WIDEST_STRIP] = {0};
    /* A new out is seldom in the cache, and this strip takes about as long as fetching one. */
    for (int c = 0; job->retained == 0 && c <= n * LANES; c += 16) __builtin_prefetch(from_row(job->out, i + 2).at + j + c, 1);
    for (; term < end; term++) {
        const Vector *right = (const Vector *)(job->b.at + j + term->offset);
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
TUNED NOT_INLINED static void sparse_rows(const Blend *job, Term *const *begins) {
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
    return 10 * nonzero < 6 * lines * (length / LANES * LANES);
}

/* For at most LISTED_ROWS by LISTED_DEPTH factors. */
TUNED static void sparse_part(const Blend *job) {
    Term terms[LISTED_ROWS * LISTED_DEPTH], *begins[LISTED_ROWS + 1], *next = begins[0] = terms;
    const Factors a = job->a;
    const int64_t depth = job->depth, stride = job->b.stride;
    for (int64_t i = 0; i < job->rows; begins[++i] = next)
        UNROLLED for (int64_t k = 0; k < depth; k++) next = listed(next, factors_from(a, i, k).at, k * stride);
    sparse_rows(job, begins);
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

/* The product of `blend` for a left factor that is mostly zeros, as the deltas behind a ReLU are. */

#pragma once

#include "products.h"

#define WIDEST_STRIP 12 /* vectors, which leaves registers for the factor */
#define FEWEST_VECTORS 24 /* in a row, so that no strip has fewer than 8 */
#define LISTED_ROWS 64
#define LISTED_DEPTH 128

typedef struct {
    float factor;
    int32_t offset; /* of the row of b that it multiplies */
} Term;

TILE void sparse_strip(const Blend *job, const Term *term, const Term *end, int64_t i, int64_t j, int n) {
    Vector sums[WIDEST_STRIP] = {0};
    /* out is seldom in the cache, and this strip takes about as long as fetching one. */
    for (int c = 0; c <= n; c += 2) __builtin_prefetch(vector_at(job->out, i + 2, j) + c, 1);
    for (; term < end; term++) {
        const Vector *right = (const Vector *)(job->b.at + j + term->offset);
        _Pragma("GCC unroll 12") for (int c = 0; c < n; c++) sums[c] += term->factor * right[c];
    }
    Vector *target = vector_at(job->out, i, j);
    const Vector *drift = job->drift.at ? vector_at(job->drift, i, j) : 0;
    const float retained = job->retained, scale = job->scale;
#define EACH(statement) _Pragma("GCC unroll 12") for (int c = 0; c < n; c++) statement
    if (drift) EACH(target[c] = retained * target[c] + (drift[c] + scale * sums[c]));
    else if (retained == 1) EACH(target[c] += scale * sums[c]);
    else if (retained == 0) EACH(target[c] = scale * sums[c]);
    else EACH(target[c] = retained * target[c] + scale * sums[c]);
#undef EACH
}

/* A strip of b stays in the first-level cache while every row passes over it. Strips are of about equal width,
 * since a narrow one would leave the multipliers waiting for each other. */
TUNED static void sparse_rows(const Blend *job, Term *const *begins) {
    int64_t vectors = job->out.stride / LANES, strips = (vectors + WIDEST_STRIP - 1) / WIDEST_STRIP;
    for (int64_t j = 0, n; strips; strips--, vectors -= n, j += n * LANES) {
        n = vectors / strips;
#define STRIPS_OF(width) \
    if (n == width) for (int64_t i = 0; i < job->rows; i++) sparse_strip(job, begins[i], begins[i + 1], i, j, width)
        STRIPS_OF(8); STRIPS_OF(9); STRIPS_OF(10); STRIPS_OF(11); STRIPS_OF(12);
#undef STRIPS_OF
    }
}

/* It takes the dense way where listing the terms would cost more than it saves. */
TUNED static void sparse_blend(Blend job) {
    if (job.depth < 24 || job.depth > LISTED_DEPTH || job.out.stride < FEWEST_VECTORS * LANES) {
        blend(job);
        return;
    }
    Term terms[LISTED_ROWS * LISTED_DEPTH + 1], *begins[LISTED_ROWS + 1] = {terms};
    for (int64_t left = job.rows; left > 0; left -= LISTED_ROWS) {
        const Factors a = job.a;
        Term *next = terms;
        job.rows = left < LISTED_ROWS ? left : LISTED_ROWS;
        for (int64_t i = 0; i < job.rows; begins[++i] = next)
            for (int64_t k = 0; k < job.depth; k++) {
                const float factor = a.at[i * a.row_step + k * a.column_step];
                *next = (Term){factor, k * job.b.stride};
                next += factor != 0;
            }
        if (10 * (next - terms) > 7 * job.rows * job.depth) blend(job);
        else sparse_rows(&job, begins);
        job.a.at += LISTED_ROWS * a.row_step;
        job.out.at += LISTED_ROWS * job.out.stride;
        if (job.drift.at) job.drift.at += LISTED_ROWS * job.drift.stride;
    }
}

/* One client's parameters: loading them, multiplying by them, stepping them, and writing out their move. */

#pragma once

#include <string.h>

#include "job.h"
#include "sparse.h"

/* One client's copy of a parameter. Within a subspace it is `value + point basis`; otherwise point is value. */
typedef struct {
    Parameter is;
    Matrix value, point, drift, basis, narrow_inputs, narrow_scratch;
    float lr, retained;
} Held;

/* Hands out zeroed matrices. With no memory yet, it only adds up how much is needed. */
typedef struct {
    float *memory;
    int64_t used;
} Arena;

static const float ONE = 1;
static const Factors ONES = {&ONE, 0, 0};

static Matrix allocate(Arena *arena, int64_t rows, int64_t columns) {
    Matrix m = {arena->memory ? arena->memory + arena->used : NULL, (columns + LANES - 1) / LANES * LANES};
    arena->used += (rows * m.stride + 2 * LANES - 1) / (2 * LANES) * (2 * LANES);
    return m;
}

/* `batch` is the most rows that it will be multiplied with. */
static Held hold(Arena *arena, const Job *job, Parameter is, int64_t batch) {
    Held held = {.is = is};
    held.point = held.value = allocate(arena, is.rows, is.columns);
    if (is.basis) {
        held.point = allocate(arena, is.rows, is.rank);
        held.basis = allocate(arena, is.rank, is.columns);
        held.narrow_inputs = allocate(arena, batch, is.rank);
        held.narrow_scratch = allocate(arena, batch, is.rank);
        for (int64_t r = 0; arena->memory && r < is.rank; r++)
            memcpy(held.basis.at + r * held.basis.stride, is.basis + r * is.columns, is.columns * sizeof(float));
    }
    if (job->shift || job->pull) held.drift = allocate(arena, is.rows, held.point.stride);
    return held;
}

TUNED static void begin(Held *held, const Job *job, int64_t client) {
    const Parameter is = held->is;
    const int64_t width = is.basis ? is.rank : is.columns;
    const float lr = held->lr = job->lr[client] * is.rate, pulled = lr * job->pull;
    held->retained = 1 - lr * (job->pull + job->weight_decay);
    if (is.basis) memset(held->point.at, 0, is.rows * held->point.stride * sizeof(float));
    for (int64_t r = 0; r < is.rows; r++) {
        const int64_t wide = is.wide_at + r * is.columns, narrow = is.narrow_at + r * width;
        float *value = held->value.at + r * held->value.stride;
        memcpy(value, job->start + client * job->start_stride + wide, is.columns * sizeof(float));
        /* The client before may have left NaN in the padding. All other padding is either never written,
         * or worked out afresh from this at every step. */
        for (int64_t c = is.columns; c < held->value.stride; c++) value[c] = 0;
        if (!held->drift.at) continue;
        float *restrict drift = held->drift.at + r * held->drift.stride;
        const float *anchor = job->anchor + client * job->anchor_stride + wide;
        const float *shift = job->shift ? job->shift + client * job->shift_stride + narrow : NULL;
        if (!shift) for (int64_t c = 0; c < width; c++) drift[c] = pulled * anchor[c];
        else if (!job->pull) for (int64_t c = 0; c < width; c++) drift[c] = -lr * shift[c];
        else for (int64_t c = 0; c < width; c++) drift[c] = pulled * anchor[c] - lr * shift[c];
    }
}

TUNED static void finish(const Held *held, const Job *job, int64_t client) {
    const Parameter is = held->is;
    const int64_t width = is.basis ? is.rank : is.columns;
    for (int64_t r = 0; r < is.rows; r++) {
        float *restrict move = job->moves + client * job->moves_stride + is.narrow_at + r * width;
        const float *point = held->point.at + r * held->point.stride;
        const float *start = job->start + client * job->start_stride + is.wide_at + r * is.columns;
        if (is.basis) memcpy(move, point, width * sizeof(float));
        else for (int64_t c = 0; c < width; c++) move[c] = point[c] - start[c];
    }
}

TUNED static void project(const Held *held, Matrix inputs, int64_t batch) {
    if (held->is.basis) dots(held->narrow_inputs, inputs, held->basis, batch, held->is.rank, 0);
}

/* out = factors times the parameter: a weight's backward pass, and with ones a bias's forward pass. */
TUNED static void multiply(const Held *held, Factors factors, Matrix out, int64_t batch) {
    Blend job = {.out = out, .a = factors, .b = held->value, .rows = batch, .depth = held->is.rows, .scale = 1};
    blend(job);
    if (!held->is.basis) return;
    job.out = held->narrow_scratch, job.b = held->point;
    blend(job);
    blend((Blend){out, {0}, held->basis, by_rows(job.out), batch, held->is.rank, 1, 1});
}

/* One step, for a gradient of factors times inputs. Within a subspace the inputs have been projected. */
TUNED static void learn(const Held *held, Factors factors, Matrix inputs, int64_t batch) {
    const Matrix b = held->is.basis ? held->narrow_inputs : inputs;
    sparse_blend((Blend){held->point, held->drift, b, factors, held->is.rows, batch, held->retained, -held->lr});
}

/* A wide first Linear layer for a client with few rows, without ever stepping its matrix.
 *
 * Under plain SGD the weight is `start - lr deltas^T rows`, over the rows seen so far. So the start is
 * multiplied once by all the client's rows, a step adds a small correction, and the move is one product. */

#pragma once

#include "parameters.h"

#define MOVE_ROWS 32 /* how many rows of the move are formed at a time, so that they stay in the cache */

typedef struct {
    Matrix rows, unmoved_outputs, deltas; /* one row for each that the client sees, in order */
    Matrix gram, move;
    int64_t seen;
} Factored;

static Factored factored_space(Arena *arena, const Job *job) {
    const Layer *layer = job->layers;
    const int64_t most = job->most_factored_rows;
    Factored f = {.rows = allocate(arena, most, layer->inputs)};
    f.unmoved_outputs = allocate(arena, most, layer->outputs);
    f.deltas = allocate(arena, most, layer->outputs);
    f.gram = allocate(arena, job->widest_batch, most);
    f.move = allocate(arena, most ? MOVE_ROWS : 0, layer->inputs);
    return f;
}

/* The weight's part of the next batch's outputs, added to what is there if `keep`. */
TUNED static void factored_forward(const Factored *f, float lr, Matrix outputs, int64_t batch, int keep) {
    const Matrix unmoved = from_row(f->unmoved_outputs, f->seen);
    if (!keep) memset(outputs.at, 0, batch * outputs.stride * sizeof(float));
    dots(f->gram, from_row(f->rows, f->seen), f->rows, batch, f->seen, 0);
    blend((Blend){outputs, unmoved, f->deltas, by_rows(f->gram), batch, f->seen, 1, -lr});
}

TUNED static void factored_learn(Factored *f, Matrix deltas, int64_t batch) {
    memcpy(from_row(f->deltas, f->seen).at, deltas.at, batch * deltas.stride * sizeof(float));
    f->seen += batch;
}

TUNED static void factored_finish(const Factored *f, const Held *weight, const Job *job, int64_t client) {
    const Parameter is = weight->is;
    float *move = job->moves + client * job->moves_stride + is.narrow_at;
    if (is.columns == f->rows.stride) {
        sparse_blend((Blend){{move, is.columns}, {0}, f->rows, by_columns(f->deltas), is.rows, f->seen, 0, -weight->lr});
        return;
    }
    /* Rows that end within a vector need room for their padding. */
    for (int64_t first = 0; first < is.rows; first += MOVE_ROWS) {
        const int64_t count = is.rows - first < MOVE_ROWS ? is.rows - first : MOVE_ROWS;
        const Factors deltas = {f->deltas.at + first, 1, f->deltas.stride};
        sparse_blend((Blend){f->move, {0}, f->rows, deltas, count, f->seen, 0, -weight->lr});
        for (int64_t r = 0; r < count; r++)
            memcpy(move + (first + r) * is.columns, from_row(f->move, r).at, is.columns * sizeof(float));
    }
}

/* A wide first Linear layer for a client with few rows, without ever stepping its matrix.
 *
 * Under plain SGD the weight is `start - lr (reach slope + deltas^T rows)`, over the rows seen so far. `slope` is the
 * gradient at the start of all but the loss. Each step multiplies `reach` and the earlier deltas by `1 - lr decay`, and
 * adds 1 to `reach`. So all but the last term is multiplied by the client's rows beforehand, a step adds a small
 * correction, and the move is one product. */

#pragma once

#include "parameters.h"

#define MOVE_ROWS 64 /* how many rows of the move are formed at a time, so that they stay in the cache */
#define WEIGHT_ROWS 4 /* and of the weight, which `dots` takes as one tile */
#define FEWEST_TRANSPOSED_ROWS 24

typedef struct {
    Matrix rows, known_outputs, deltas; /* one row for each that the client sees, in order */
    Matrix gram, move, weight, slope;
    Matrix transposed; /* the start, if all clients share it and there is no slope */
    int is_transposed;
    int64_t seen;
    float reach;
} Factored;

static int pulls_elsewhere(const Job *job) { return job->layers->weight.pull && job->anchor != job->start; }
static int has_slope(const Job *job) { return job->shift || job->weight_decay || pulls_elsewhere(job); }

static Factored factored_space(Arena *arena, const Job *job) {
    const Layer *layer = job->layers;
    const int64_t most = job->most_factored_rows;
    if (!most) return (Factored){0};
    Factored f = {.rows = allocate(arena, most, layer->inputs)};
    f.known_outputs = allocate(arena, most, layer->outputs);
    f.deltas = allocate(arena, most, layer->outputs);
    f.gram = allocate(arena, job->widest_batch, most);
    f.move = allocate(arena, MOVE_ROWS, layer->inputs);
    f.weight = allocate(arena, WEIGHT_ROWS, layer->inputs);
    f.slope = allocate(arena, WEIGHT_ROWS, layer->inputs);
    if (!job->start_stride && !has_slope(job) && layer->outputs >= FEWEST_SPARSE_COLUMNS)
        f.transposed = allocate(arena, layer->inputs, layer->outputs);
    return f;
}

/* One row of the slope, or NULL. `room` is written only if the slope is more than the shift. */
TUNED static const float *slope_row(const Held *weight, Places at, int64_t row, float *restrict room) {
    const Job *job = weight->job;
    const int64_t width = weight->is.columns;
    const float *start = at.start + row * width, *anchor = at.anchor + row * width;
    const float *shift = at.shift ? at.shift + row * width : NULL;
    if (!job->weight_decay && !pulls_elsewhere(job)) return shift;
    const float decay = job->weight_decay, pull = weight->is.pull;
    for (int64_t c = 0; c < width; c++) room[c] = decay * start[c] + pull * (start[c] - anchor[c]);
    for (int64_t c = 0; shift && c < width; c++) room[c] += shift[c];
    return room;
}

/* With the start transposed, the zeros among the inputs can be skipped. Images have many. */
TUNED static void outputs_by_inputs(Factored *f, const Held *weight, Places at, int64_t rows) {
    const int64_t outputs = weight->is.rows, inputs = weight->is.columns;
    for (int64_t first = 0; !f->is_transposed && first < outputs; first += 16)
        for (int64_t c = 0; c < inputs; c++)
            for (int64_t r = first; r < least(first + 16, outputs); r++)
                from_row(f->transposed, c).at[r] = at.start[r * inputs + c];
    f->is_transposed = 1;
    sparse_blend((Blend){f->known_outputs, {0}, f->transposed, by_rows(f->rows), rows, inputs, 0, 1});
}

/* A few rows of the weight go through all the client's steps while they are in the cache. */
TUNED static void outputs_by_units(const Factored *f, const Held *weight, Places at, int64_t client, int64_t rows) {
    const Job *job = weight->job;
    const int64_t width = weight->is.columns;
    /* The client before may have left NaN in the padding. */
    load(f->known_outputs, NULL, rows, weight->is.rows);
    for (int64_t unit = 0; unit < weight->is.rows; unit += WEIGHT_ROWS) {
        const int64_t units = least(WEIGHT_ROWS, weight->is.rows - unit);
        const float *slopes[WEIGHT_ROWS];
        for (int64_t u = 0; u < units; u++) slopes[u] = slope_row(weight, at, unit + u, from_row(f->slope, u).at);
        load(f->weight, at.start + unit * width, units, width);
        float gain = -weight->lr;
        for (int64_t row = 0, step = client; row < rows; step += job->clients, gain *= 1 - weight->lr * weight->decay) {
            const int64_t batch = has_slope(job) ? job->sizes[step] : rows;
            const Matrix outputs = {from_row(f->known_outputs, row).at + unit, f->known_outputs.stride};
            dots(outputs, from_row(f->rows, row), f->weight, batch, units, 0);
            row += batch;
            for (int64_t u = 0; row < rows && u < units; u++) {
                float *restrict moved = from_row(f->weight, u).at;
                for (int64_t c = 0; c < width; c++) moved[c] += gain * slopes[u][c];
            }
        }
    }
}

/* The client's `rows` rows have been gathered. */
TUNED static void factored_begin(Factored *f, Held *weight, int64_t client, int64_t rows) {
    weight->lr = weight->job->lr[client] * weight->is.rate;
    f->seen = 0, f->reach = 0;
    /* The transpose is made once for a block, and a few rows would not repay it. */
    if (f->transposed.at && rows >= FEWEST_TRANSPOSED_ROWS) outputs_by_inputs(f, weight, places(weight, client), rows);
    else outputs_by_units(f, weight, places(weight, client), client, rows);
}

/* The weight's part of the next batch's outputs, added to what is there if `keep`. */
TUNED static void factored_forward(const Factored *f, float lr, Matrix outputs, int64_t batch, int keep) {
    const Matrix known = from_row(f->known_outputs, f->seen);
    if (!keep) memset(outputs.at, 0, batch * outputs.stride * sizeof(float));
    dots(f->gram, from_row(f->rows, f->seen), f->rows, batch, f->seen, 0);
    blend((Blend){outputs, known, f->deltas, by_rows(f->gram), batch, f->seen, 1, -lr});
}

TUNED static void factored_learn(Factored *f, const Held *weight, Matrix deltas, int64_t batch) {
    const float retained = 1 - weight->lr * weight->decay;
    float *restrict earlier = f->deltas.at;
    if (retained != 1) for (int64_t i = 0; i < f->seen * deltas.stride; i++) earlier[i] *= retained;
    memcpy(earlier + f->seen * deltas.stride, deltas.at, batch * deltas.stride * sizeof(float));
    f->seen += batch;
    f->reach = retained * f->reach + 1;
}

/* Writes the move, and returns its squared norm. */
TUNED static double factored_finish(const Factored *f, const Held *weight, int64_t client) {
    const Parameter is = weight->is;
    const Places at = places(weight, client);
    double squares = 0;
    for (int64_t first = 0; first < is.rows; first += MOVE_ROWS) {
        const int64_t count = least(MOVE_ROWS, is.rows - first);
        const Factors deltas = factors_from(by_columns(f->deltas), first, 0);
        /* Rows that end within a vector need room for their padding. */
        const Matrix out = is.columns == f->move.stride ? (Matrix){at.move + first * is.columns, is.columns} : f->move;
        sparse_blend((Blend){out, {0}, f->rows, deltas, count, f->seen, 0, -weight->lr});
        for (int64_t r = 0; r < count; r++) {
            const float *slope = slope_row(weight, at, first + r, f->slope.at);
            float *move = at.move + (first + r) * is.columns;
            squares += write_move(move, from_row(out, r).at, -weight->lr * f->reach, slope, is.columns);
        }
    }
    return squares;
}

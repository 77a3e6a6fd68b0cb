/* One client's parameters: loading them, multiplying by them, stepping them, and writing out their move. */

#pragma once

#include <string.h>

#include "job.h"
#include "sparse.h"

#define GRADIENT_FLOATS 8192 /* how much of a gradient is formed at a time, so that it is used from the cache */

/* One client's copy of a parameter. Within a subspace it is `value + point basis`; otherwise point is value.
 *
 * Under plain SGD the product that gives a Linear layer's gradient is also its step. Such a parameter is fused: it has
 * no `gradient`, and its `offset` has been multiplied by minus the learning rate. */
typedef struct {
    Parameter is;
    const Job *job;
    Matrix value, point, offset, basis, narrow_inputs, narrow_scratch;
    Matrix gradient, first, second;
    int64_t gradient_rows; /* none if it is fused */
    float lr, decay;
    double count; /* of the optimiser's steps, with the one that is being taken */
} Held;

/* Hands out zeroed matrices. With no memory yet, it only adds up how much is needed. */
typedef struct {
    float *memory;
    int64_t used;
} Arena;

static const float ONE = 1;
static const Factors ONES = {&ONE, 0, 0};

static Matrix allocate(Arena *arena, int64_t rows, int64_t columns) {
    Matrix m = {arena->memory ? arena->memory + arena->used : NULL, whole_vectors(columns)};
    arena->used += (rows * m.stride + 2 * LANES - 1) / (2 * LANES) * (2 * LANES);
    return m;
}

static int32_t *allocate_integers(Arena *arena, int64_t count) { return (int32_t *)allocate(arena, 1, count).at; }

static int is_plain(const Job *job) {
    return !(job->optimizer.adam || job->optimizer.momentum || job->optimizer.decoupled_decay || job->clip);
}

static int64_t point_width(const Parameter *is) { return is->basis ? is->rank : is->columns; }

static Held without_memory(const Job *job, Parameter is) {
    return (Held){.is = is, .job = job, .decay = is.pull + job->weight_decay};
}

/* `batch` is the most rows that it will be multiplied with. A convolution `is_formed`: it hands over whole gradients. */
static Held hold(Arena *arena, const Job *job, Parameter is, int64_t batch, int is_formed) {
    Held held = without_memory(job, is);
    held.point = held.value = allocate(arena, is.rows, is.columns);
    if (is.basis) {
        held.point = allocate(arena, is.rows, is.rank);
        held.basis = allocate(arena, is.rank, is.columns);
        held.narrow_inputs = allocate(arena, batch, is.rank);
        held.narrow_scratch = allocate(arena, batch, is.rank);
        for (int64_t r = 0; arena->memory && r < is.rank; r++)
            memcpy(held.basis.at + r * held.basis.stride, is.basis + r * is.columns, is.columns * sizeof(float));
    }
    if (!is.trains) return held;
    const int64_t width = held.point.stride;
    if (job->shift || is.pull) held.offset = allocate(arena, is.rows, width);
    if (is_formed || job->clip) held.gradient_rows = is.rows;
    else if (!is_plain(job)) held.gradient_rows = least(is.rows, (GRADIENT_FLOATS / width / 4 + 4) * 4);
    held.gradient = allocate(arena, held.gradient_rows, width);
    if (job->optimizer.adam || job->optimizer.momentum) held.first = allocate(arena, is.rows, width);
    if (job->optimizer.adam) held.second = allocate(arena, is.rows, width);
    return held;
}

/* Copies rows that lie end to end, or zeros for NULL. The client before may have left NaN in the padding. All other
 * padding is either never written, or worked out afresh from this at every step. */
TUNED static void load(Matrix m, const float *rows, int64_t count, int64_t width) {
    if (!rows) memset(m.at, 0, count * m.stride * sizeof(float));
    for (int64_t r = 0; rows && r < count; r++) {
        *vector_at(m, r, m.stride - LANES) = (Vector){0};
        memcpy(from_row(m, r).at, rows + r * width, width * sizeof(float));
    }
}

TUNED static void unload(Matrix m, float *rows, int64_t count, int64_t width) {
    for (int64_t r = 0; r < count; r++) memcpy(rows + r * width, from_row(m, r).at, width * sizeof(float));
}

/* Where a client's vectors have this parameter. `shift` is NULL if there is none. */
typedef struct {
    const float *start, *anchor, *shift;
    float *move;
} Places;

static Places places(const Held *held, int64_t client) {
    const Job *job = held->job;
    const int64_t wide = held->is.wide_at, narrow = held->is.narrow_at;
    return (Places){job->start + client * job->start_stride + wide, job->anchor + client * job->anchor_stride + wide,
                    job->shift ? job->shift + client * job->shift_stride + narrow : NULL,
                    job->moves + client * job->moves_stride + narrow};
}

static float *of_client(float *kept, const Parameter *is, int64_t client) {
    return kept ? kept + client * is->rows * is->columns : NULL;
}

TUNED static void begin(Held *held, int64_t client) {
    const Parameter is = held->is;
    if (!is.rows) return;
    const Places at = places(held, client);
    const int64_t width = point_width(&is);
    held->lr = held->job->lr[client] * is.rate;
    held->count = is.count ? is.count[client] : 0;
    load(held->value, at.start, is.rows, is.columns);
    if (is.basis) load(held->point, NULL, is.rows, width);
    if (held->first.at) load(held->first, of_client(is.first, &is, client), is.rows, width);
    if (held->second.at) load(held->second, of_client(is.second, &is, client), is.rows, width);
    const float shifted = held->gradient_rows ? 1 : -held->lr, pulled = -shifted * is.pull;
    for (int64_t r = 0; held->offset.at && r < is.rows; r++) {
        float *restrict offset = from_row(held->offset, r).at;
        const float *anchor = at.anchor + r * is.columns, *shift = at.shift ? at.shift + r * width : NULL;
        if (!shift) for (int64_t c = 0; c < width; c++) offset[c] = pulled * anchor[c];
        else if (!is.pull) for (int64_t c = 0; c < width; c++) offset[c] = shifted * shift[c];
        else for (int64_t c = 0; c < width; c++) offset[c] = pulled * anchor[c] + shifted * shift[c];
    }
}

/* Writes `numbers`, plus `factor` times `more` unless that is NULL, and returns the squared norm of what it wrote. */
TILE double write_move(float *move, const float *numbers, float factor, const float *more, int64_t width) {
    Vector sums[4] = {0};
    double total = 0;
    int64_t c = 0;
#define WRITE(sum) \
    do { \
        Vector v = *(const Vector *)(numbers + c); \
        if (more) v += factor * *(const Vector *)(more + c); \
        *(Vector *)(move + c) = v, sum += v * v, c += LANES; \
    } while (0)
    while (width - c >= 4 * LANES) UNROLLED for (int i = 0; i < 4; i++) WRITE(sums[i]);
    while (width - c >= LANES) WRITE(sums[0]);
#undef WRITE
    for (; c < width; c++) {
        move[c] = more ? numbers[c] + factor * more[c] : numbers[c];
        total += move[c] * move[c];
    }
    return total + sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* Hands back the move and any kept state of the optimiser, and returns the move's squared norm. */
TUNED static double finish(const Held *held, int64_t client) {
    const Parameter is = held->is;
    const Places at = places(held, client);
    const int64_t width = point_width(&is);
    double squares = 0;
    for (int64_t r = 0; r < is.rows; r++) {
        const float *start = is.basis ? NULL : at.start + r * is.columns;
        squares += write_move(at.move + r * width, from_row(held->point, r).at, -1, start, width);
    }
    if (!is.trains) return squares;
    if (is.first) unload(held->first, of_client(is.first, &is, client), is.rows, width);
    if (is.second) unload(held->second, of_client(is.second, &is, client), is.rows, width);
    if (is.count) is.count[client] = held->count;
    return squares;
}

TUNED static void project(const Held *held, Matrix inputs, int64_t batch) {
    if (held->is.basis) dots(held->narrow_inputs, inputs, held->basis, batch, held->is.rank, 0);
}

/* out = factors times the parameter: a weight's backward pass, and with ones a bias's forward pass. */
TUNED static void multiply(const Held *held, Factors factors, Matrix out, int64_t batch) {
    Blend job = {.out = out, .a = factors, .b = held->value, .rows = batch, .depth = held->is.rows, .scale = 1};
    sparse_blend(job);
    if (!held->is.basis) return;
    job.out = held->narrow_scratch, job.b = held->point;
    blend(job);
    blend((Blend){out, {0}, held->basis, by_rows(job.out), batch, held->is.rank, 1, 1});
}

/* The rows from `row` on that `gradient` now holds. Their padding is zero throughout, and every rule leaves it so. */
static Stretch stretch(const Held *held, int64_t row) {
    const int64_t at = row * held->point.stride, rows = least(held->gradient_rows, held->is.rows - row);
#define FROM(matrix) (held->matrix.at ? held->matrix.at + at : NULL)
    return (Stretch){FROM(point), FROM(first), FROM(second), held->gradient.at, FROM(offset),
                     rows * held->point.stride, held->decay};
#undef FROM
}

TUNED static void step(const Held *held, int64_t row, float shrink) {
    optimizer_step(&held->job->optimizer, stretch(held, row), held->lr, shrink, held->count);
}

/* One step, for a gradient of factors times inputs. Within a subspace the inputs have been projected.
 * Under clipping it only leaves the gradient, for `step` to use once the norm of them all is known. */
TUNED static void learn(const Held *held, Factors factors, Matrix inputs, int64_t batch) {
    if (!held->is.trains) return;
    const Matrix b = held->is.basis ? held->narrow_inputs : inputs;
    const int64_t rows = held->is.rows, some = held->gradient_rows;
    if (!some) sparse_blend((Blend){held->point, held->offset, b, factors, rows, batch, 1 - held->lr * held->decay, -held->lr});
    for (int64_t row = 0; some && row < rows; row += some) {
        sparse_blend((Blend){held->gradient, {0}, b, factors_from(factors, row, 0), least(some, rows - row), batch, 0, 1});
        if (!held->job->clip) step(held, row, 1);
    }
}

/* The same, for a gradient that has been formed. */
TUNED static void learn_formed(const Held *held, Matrix gradient) {
    if (!held->is.trains) return;
    if (held->is.basis) dots(held->gradient, gradient, held->basis, held->is.rows, held->is.rank, 0);
    else memcpy(held->gradient.at, gradient.at, held->is.rows * gradient.stride * sizeof(float));
    if (!held->job->clip) step(held, 0, 1);
}

/* Local SGD on a stack of Linear and ReLU layers, for one client after another.
 *
 * A client's weights stay in the cache for all its steps and nothing is padded to match other clients,
 * so unequal clients cost no more per row than equal ones. kernel.py mirrors the three public structs. */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "products.h"

/* A weight, or a bias as a matrix of one row. */
typedef struct {
    int64_t rows, columns; /* no rows: the layer has no such parameter */
    int64_t wide_at;       /* where it starts in a model's vector */
    int64_t narrow_at;     /* and in a shift or a move, which within a subspace are shorter */
    int64_t rank;
    const float *basis; /* rank by columns, or NULL outside a subspace */
    double rate;
} Parameter;

typedef struct {
    Parameter weight, bias;
    int64_t relu;
} Layer;

enum { CROSS_ENTROPY, SQUARED_ERROR, BINARY_CROSS_ENTROPY };

typedef struct {
    const Layer *layers;
    int64_t depth, loss;
    const void *x, *y;
    int64_t x_is_bytes;
    /* Client i's batch at step s is the `sizes[s, i]` rows named from `order[begins[s, i]]` on. */
    const int64_t *order, *begins, *sizes;
    int64_t clients, steps, widest_batch;
    const double *lr;
    double pull, weight_decay;
    /* A stride of 0 means that all clients share the vector. shift may be NULL. */
    const float *start, *anchor, *shift;
    int64_t start_stride, anchor_stride, shift_stride;
    float *moves, *loss_sums;
    int64_t moves_stride;
} Job;

/* One client's copy of a parameter. Within a subspace it is `value + point basis`; otherwise point is value. */
typedef struct {
    Parameter is;
    Matrix value, point, drift, basis, narrow_inputs, narrow_scratch;
    float lr, retained;
} Held;

typedef struct {
    Held weight, bias;
    Matrix inputs, outputs, deltas;
} Stage;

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

static Held hold(Arena *arena, const Job *job, Parameter is) {
    Held held = {.is = is};
    held.point = held.value = allocate(arena, is.rows, is.columns);
    if (is.basis) {
        held.point = allocate(arena, is.rows, is.rank);
        held.basis = allocate(arena, is.rank, is.columns);
        held.narrow_inputs = allocate(arena, job->widest_batch, is.rank);
        held.narrow_scratch = allocate(arena, job->widest_batch, is.rank);
        for (int64_t r = 0; arena->memory && r < is.rank; r++)
            memcpy(held.basis.at + r * held.basis.stride, is.basis + r * is.columns, is.columns * sizeof(float));
    }
    if (job->shift || job->pull) held.drift = allocate(arena, is.rows, held.point.stride);
    return held;
}

static void lay_out(Arena *arena, const Job *job, Stage *stages) {
    Matrix inputs = allocate(arena, job->widest_batch, job->layers[0].weight.columns);
    for (int64_t l = 0; l < job->depth; l++) {
        const Layer *layer = job->layers + l;
        stages[l].weight = hold(arena, job, layer->weight);
        stages[l].bias = hold(arena, job, layer->bias);
        stages[l].inputs = inputs;
        stages[l].outputs = inputs = allocate(arena, job->widest_batch, layer->weight.rows);
        stages[l].deltas = allocate(arena, job->widest_batch, layer->weight.rows);
    }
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
    const Factors narrow = {job.out.at, job.out.stride, 1};
    blend((Blend){out, {0}, held->basis, narrow, batch, held->is.rank, 1, 1});
}

/* One step, for a gradient of factors times inputs. Within a subspace the inputs have been projected. */
TUNED static void learn(const Held *held, Factors factors, Matrix inputs, int64_t batch) {
    const Matrix b = held->is.basis ? held->narrow_inputs : inputs;
    blend((Blend){held->point, held->drift, b, factors, held->is.rows, batch, held->retained, -held->lr});
}

TUNED static void forward(const Stage *stage, int relu, int64_t batch) {
    const Held *weight = &stage->weight;
    const int has_bias = stage->bias.is.rows > 0;
    if (has_bias) multiply(&stage->bias, ONES, stage->outputs, batch);
    dots(stage->outputs, stage->inputs, weight->value, batch, weight->is.rows, has_bias);
    project(weight, stage->inputs, batch);
    if (weight->is.basis) dots(stage->outputs, weight->narrow_inputs, weight->point, batch, weight->is.rows, 1);
    float *outputs = stage->outputs.at;
    if (relu) for (int64_t i = 0; i < batch * stage->outputs.stride; i++) outputs[i] = outputs[i] < 0 ? 0 : outputs[i];
}

TUNED static void backward(const Stage *stage, int relu, const Stage *below, int64_t batch) {
    const Matrix deltas = stage->deltas;
    const float *outputs = stage->outputs.at;
    if (relu) for (int64_t i = 0; i < batch * deltas.stride; i++) deltas.at[i] = outputs[i] <= 0 ? 0 : deltas.at[i];
    if (below) multiply(&stage->weight, (Factors){deltas.at, deltas.stride, 1}, below->deltas, batch);
    learn(&stage->weight, (Factors){deltas.at, 1, deltas.stride}, stage->inputs, batch);
    if (!stage->bias.is.rows) return;
    project(&stage->bias, deltas, batch);
    learn(&stage->bias, ONES, deltas, batch);
}

TUNED static void gather(const Job *job, Matrix inputs, const int64_t *rows, int64_t batch) {
    const int64_t width = job->layers[0].weight.columns;
    for (int64_t i = 0; i < batch; i++) {
        float *restrict row = inputs.at + i * inputs.stride;
        if (job->x_is_bytes) {
            const uint8_t *pixels = (const uint8_t *)job->x + rows[i] * width;
            for (int64_t c = 0; c < width; c++) row[c] = pixels[c] / 255.0f;
        } else {
            memcpy(row, (const float *)job->x + rows[i] * width, width * sizeof(float));
        }
    }
}

/* One row's loss. Its gradient, times `share`, goes to deltas. */
TUNED static float row_loss(const Job *job, int64_t row, const float *outputs, float *deltas, float share) {
    const int64_t width = job->layers[job->depth - 1].weight.rows;
    float total = 0;
    if (job->loss == CROSS_ENTROPY) {
        const int64_t label = ((const int64_t *)job->y)[row];
        float top = outputs[0];
        for (int64_t c = 1; c < width; c++) top = outputs[c] > top ? outputs[c] : top;
        for (int64_t c = 0; c < width; c++) total += deltas[c] = expf(outputs[c] - top);
        for (int64_t c = 0; c < width; c++) deltas[c] = (deltas[c] / total - (c == label)) * share;
        return logf(total) + (top - outputs[label]);
    }
    const float *targets = (const float *)job->y + row * width;
    for (int64_t c = 0; c < width; c++) {
        const float z = outputs[c], y = targets[c];
        const int squared = job->loss == SQUARED_ERROR;
        total += squared ? (z - y) * (z - y) : fmaxf(z, 0) + log1pf(expf(-fabsf(z))) - z * y;
        deltas[c] = (squared ? 2 * (z - y) : 1 / (1 + expf(-z)) - y) * share / width;
    }
    return total / width;
}

TUNED static float train_client(const Job *job, Stage *stages, int64_t client) {
    const Stage *last = stages + job->depth - 1;
    float loss_sum = 0;
    for (Stage *stage = stages; stage <= last; stage++) {
        begin(&stage->weight, job, client);
        begin(&stage->bias, job, client);
    }
    for (int64_t at = client; at < job->steps * job->clients && job->sizes[at]; at += job->clients) {
        const int64_t batch = job->sizes[at], *rows = job->order + job->begins[at];
        gather(job, stages->inputs, rows, batch);
        for (int64_t l = 0; l < job->depth; l++) forward(stages + l, job->layers[l].relu, batch);
        float loss = 0;
        for (int64_t i = 0, row = 0; i < batch; i++, row += last->outputs.stride)
            loss += row_loss(job, rows[i], last->outputs.at + row, last->deltas.at + row, 1.0f / batch);
        loss_sum += loss / batch;
        for (int64_t l = job->depth - 1; l >= 0; l--)
            backward(stages + l, job->layers[l].relu, l ? stages + l - 1 : NULL, batch);
    }
    for (Stage *stage = stages; stage <= last; stage++) {
        finish(&stage->weight, job, client);
        finish(&stage->bias, job, client);
    }
    return loss_sum;
}

/* Whether this processor has the instructions that the TUNED functions were compiled for. */
int is_supported(void) {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return 1;
#endif
}

/* Returns 0, or 1 if memory ran out. */
int train(const Job *job) {
    Stage *stages = malloc(job->depth * sizeof(Stage));
    Arena arena = {0};
    if (stages) lay_out(&arena, job, stages);
    const size_t bytes = arena.used * sizeof(float);
    arena = (Arena){stages ? aligned_alloc(2 * sizeof(Vector), bytes) : NULL, 0};
    if (arena.memory) {
        memset(arena.memory, 0, bytes);
        lay_out(&arena, job, stages);
        for (int64_t client = 0; client < job->clients; client++)
            job->loss_sums[client] = train_client(job, stages, client);
    }
    const int failed = !arena.memory;
    free(arena.memory);
    free(stages);
    return failed;
}

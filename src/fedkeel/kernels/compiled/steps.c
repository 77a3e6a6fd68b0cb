/* Local SGD on a stack of Linear layers and convolutions, for one client after another.
 *
 * A client's weights stay in the cache for all its steps and nothing is padded to match other clients,
 * so unequal clients cost no more per row than equal ones. */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "convolution.h"
#include "dropout.h"
#include "factored.h"
#include "parameters.h"
#include "pooled.h"

typedef struct {
    Held weight, bias;
    Matrix inputs, outputs, deltas;
    Workspace space;
    Pooled pooled;
    Factored factored;
    int is_factored; /* for this client; the weight then keeps the start, for the next one too */
} Stage;

static void lay_out(Arena *arena, const Job *job, Stage *stages) {
    Matrix inputs = allocate(arena, job->widest_batch, job->layers->inputs);
    for (int64_t l = 0; l < job->depth; l++) {
        const Layer *layer = job->layers + l;
        const int is_convolution = layer->geometry.channels > 0;
        stages[l].weight = hold(arena, job, layer->weight, is_convolution ? layer->weight.rows : job->widest_batch);
        stages[l].bias = hold(arena, job, layer->bias, job->widest_batch);
        stages[l].inputs = inputs;
        stages[l].outputs = inputs = allocate(arena, job->widest_batch, layer->outputs);
        stages[l].deltas = allocate(arena, job->widest_batch, layer->outputs);
        if (is_convolution) stages[l].space = workspace(arena, layer, job->widest_batch);
        if (is_pooled(&layer->geometry)) stages[l].pooled = pooled_space(arena, layer);
        stages[l].is_factored = 0;
    }
    stages->factored = factored_space(arena, job);
}

TUNED static void linear_forward(const Stage *stage, int64_t batch) {
    const Held *weight = &stage->weight;
    const int has_bias = stage->bias.is.rows > 0;
    if (has_bias) multiply(&stage->bias, ONES, stage->outputs, batch);
    if (stage->is_factored) factored_forward(&stage->factored, weight->lr, stage->outputs, batch, has_bias);
    else dots(stage->outputs, stage->inputs, weight->value, batch, weight->is.rows, has_bias);
    project(weight, stage->inputs, batch);
    if (weight->is.basis) dots(stage->outputs, weight->narrow_inputs, weight->point, batch, weight->is.rows, 1);
}

TUNED static void linear_backward(Stage *stage, Matrix below, int64_t batch) {
    const Matrix deltas = stage->deltas;
    if (below.at) multiply(&stage->weight, by_rows(deltas), below, batch);
    if (stage->is_factored) factored_learn(&stage->factored, deltas, batch);
    else learn(&stage->weight, by_columns(deltas), stage->inputs, batch);
    if (!stage->bias.is.rows) return;
    project(&stage->bias, deltas, batch);
    learn(&stage->bias, ONES, deltas, batch);
}

TUNED static void forward(const Layer *layer, const Stage *s, int64_t batch, int64_t step_and_client) {
    if (is_pooled(&layer->geometry))
        convolve_pooled(layer, &s->space, &s->pooled, &s->weight, &s->bias, s->inputs, s->outputs, batch);
    else if (layer->geometry.channels) convolve(layer, &s->space, &s->weight, &s->bias, s->inputs, s->outputs, batch);
    else linear_forward(s, batch);
    float *outputs = s->outputs.at;
    if (layer->relu) for (int64_t i = 0; i < batch * s->outputs.stride; i++) outputs[i] = outputs[i] < 0 ? 0 : outputs[i];
    if (layer->dropout) drop(layer, step_and_client, s->outputs, batch);
}

/* It fills `below`, the deltas of the layer underneath if there is one, and then steps. */
TUNED static void backward(const Layer *layer, Stage *s, Matrix below, int64_t batch, int64_t step_and_client) {
    float *deltas = s->deltas.at;
    const float *outputs = s->outputs.at;
    const int64_t count = batch * s->deltas.stride;
    if (layer->relu) for (int64_t i = 0; i < count; i++) deltas[i] = outputs[i] <= 0 ? 0 : deltas[i];
    if (layer->dropout) drop(layer, step_and_client, s->deltas, batch);
    if (is_pooled(&layer->geometry))
        convolve_pooled_back(layer, &s->space, &s->pooled, &s->weight, &s->bias, s->inputs, s->deltas, below, batch);
    else if (layer->geometry.channels) convolve_back(layer, &s->space, &s->weight, &s->bias, s->inputs, s->deltas, below, batch);
    else linear_backward(s, below, batch);
}

/* The rows are scattered in memory, so each is asked for a little before it is copied. */
TUNED static void gather(const Job *job, Matrix inputs, const int64_t *rows, int64_t batch) {
    const int64_t width = job->layers->inputs, bytes = width * (job->x_is_bytes ? 1 : sizeof(float));
    const uint8_t *x = job->x;
    for (int64_t i = 0; i < batch; i++) {
        float *restrict row = inputs.at + i * inputs.stride;
        const uint8_t *restrict given = x + rows[i] * bytes;
        for (int64_t at = 0; i + 2 < batch && at < bytes; at += 64) __builtin_prefetch(x + rows[i + 2] * bytes + at);
        if (job->x_is_bytes) for (int64_t c = 0; c < width; c++) row[c] = given[c] * (1 / 255.0f);
        else memcpy(row, given, bytes);
    }
}

/* One row's loss. Its gradient, times `share`, goes to deltas. */
TUNED static float row_loss(const Job *job, int64_t row, const float *outputs, float *deltas, float share) {
    const int64_t width = job->layers[job->depth - 1].outputs;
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

TUNED static void begin_first_weight(const Job *job, Stage *stage, int64_t client) {
    Factored *f = &stage->factored;
    const int64_t end = job->steps * job->clients;
    int64_t rows = 0;
    for (int64_t at = client; at < end; at += job->clients) rows += job->sizes[at];
    const int holds_start = stage->is_factored;
    stage->is_factored = rows <= job->most_factored_rows;
    if (holds_start && stage->is_factored) stage->weight.lr = job->lr[client] * stage->weight.is.rate;
    else begin(&stage->weight, job, client);
    if (!stage->is_factored) return;
    for (int64_t at = client, row = 0; at < end; row += job->sizes[at], at += job->clients)
        gather(job, from_row(f->rows, row), job->order + job->begins[at], job->sizes[at]);
    dots(f->unmoved_outputs, f->rows, stage->weight.value, rows, stage->weight.is.rows, 0);
    f->seen = 0;
}

TUNED static float train_client(const Job *job, Stage *stages, int64_t client) {
    const Stage *last = stages + job->depth - 1;
    float loss_sum = 0;
    for (Stage *stage = stages; stage <= last; stage++) {
        if (stage == stages) begin_first_weight(job, stage, client);
        else begin(&stage->weight, job, client);
        begin(&stage->bias, job, client);
    }
    for (int64_t at = client; at < job->steps * job->clients && job->sizes[at]; at += job->clients) {
        const int64_t batch = job->sizes[at], *rows = job->order + job->begins[at];
        if (!stages->is_factored) gather(job, stages->inputs, rows, batch);
        for (int64_t l = 0; l < job->depth; l++) forward(job->layers + l, stages + l, batch, at);
        float loss = 0;
        for (int64_t i = 0, row = 0; i < batch; i++, row += last->outputs.stride)
            loss += row_loss(job, rows[i], last->outputs.at + row, last->deltas.at + row, 1.0f / batch);
        loss_sum += loss / batch;
        for (int64_t l = job->depth - 1; l >= 0; l--)
            backward(job->layers + l, stages + l, l ? stages[l - 1].deltas : (Matrix){0}, batch, at);
    }
    for (Stage *stage = stages; stage <= last; stage++) {
        if (stage->is_factored) factored_finish(&stage->factored, &stage->weight, job, client);
        else finish(&stage->weight, job, client);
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

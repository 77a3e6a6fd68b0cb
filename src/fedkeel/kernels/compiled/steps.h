/* Local training on a stack of Linear layers and convolutions, for one client after another.
 *
 * A client's weights stay in the cache for all its steps and nothing is padded to match other clients,
 * so unequal clients cost no more per row than equal ones. */

#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "convolution.h"
#include "dropout.h"
#include "factored.h"
#include "parameters.h"
#include "pooled.h"
#include "rows.h"

typedef struct {
    Held weight, bias;
    Matrix inputs, outputs, deltas;
    Workspace space;
    Pooled pooled;
    Factored factored;
    int is_factored; /* for this client */
} Stage;

static int64_t rows_seen(const Job *job, int64_t client) {
    int64_t rows = 0;
    for (int64_t at = client; at < job->steps * job->clients; at += job->clients) rows += job->sizes[at];
    return rows;
}

static int is_factored(const Job *job, int64_t client) {
    return job->most_factored_rows && rows_seen(job, client) <= job->most_factored_rows;
}

static void lay_out(Arena *arena, const Job *job, Stage *stages) {
    int all_factored = 1;
    for (int64_t client = 0; client < job->clients; client++) all_factored &= is_factored(job, client);
    Matrix inputs = allocate(arena, job->widest_batch, job->layers->inputs);
    for (int64_t l = 0; l < job->depth; l++) {
        const Layer *layer = job->layers + l;
        const int is_convolution = layer->geometry.channels > 0;
        const int64_t batch = is_convolution ? layer->weight.rows : job->widest_batch;
        stages[l].weight = l == 0 && all_factored ? without_memory(job, layer->weight)
                                                  : hold(arena, job, layer->weight, batch, is_convolution);
        stages[l].bias = hold(arena, job, layer->bias, job->widest_batch, is_convolution);
        stages[l].inputs = inputs;
        stages[l].outputs = inputs = allocate(arena, job->widest_batch, layer->outputs);
        stages[l].deltas = allocate(arena, job->widest_batch, layer->outputs);
        if (is_convolution) stages[l].space = workspace(arena, layer, is_pooled(&layer->geometry) ? 0 : job->widest_batch);
        if (is_pooled(&layer->geometry)) stages[l].pooled = pooled_space(arena, layer, job->widest_batch, l == 0);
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
    if (stage->is_factored) factored_learn(&stage->factored, &stage->weight, deltas, batch);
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

TUNED static void begin_first_weight(const Job *job, Stage *stage, int64_t client) {
    Factored *f = &stage->factored;
    stage->is_factored = is_factored(job, client);
    if (!stage->is_factored) {
        begin(&stage->weight, client);
        return;
    }
    int64_t rows = 0;
    for (int64_t at = client; at < job->steps * job->clients; rows += job->sizes[at], at += job->clients)
        gather(job, from_row(f->rows, rows), at);
    factored_begin(f, &stage->weight, client, rows);
}

/* Every parameter that trains has left its gradient. */
TUNED static void step_clipped(const Job *job, Stage *stages) {
    double squares = 0;
    for (Stage *s = stages; s < stages + job->depth; s++) {
        if (s->weight.is.trains) squares += direction_squares(stretch(&s->weight, 0));
        if (s->bias.is.trains) squares += direction_squares(stretch(&s->bias, 0));
    }
    const double ratio = job->clip / sqrt(squares);
    const float shrink = ratio > 1 ? 1 : ratio;
    for (Stage *s = stages; s < stages + job->depth; s++) {
        if (s->weight.is.trains) step(&s->weight, 0, shrink);
        if (s->bias.is.trains) step(&s->bias, 0, shrink);
    }
}

/* Returns the batch's mean loss. The backward pass ends at the `lowest` layer that trains. */
TUNED static float train_batch(const Job *job, Stage *stages, int64_t lowest, int64_t step_and_client) {
    const Stage *last = stages + job->depth - 1;
    const int64_t batch = job->sizes[step_and_client];
    if (!stages->is_factored) gather(job, stages->inputs, step_and_client);
    for (int64_t l = 0; l < job->depth; l++) forward(job->layers + l, stages + l, batch, step_and_client);
    const float loss = batch_loss(job, last->outputs, last->deltas, step_and_client);
    for (int64_t l = job->depth - 1; l >= lowest; l--) {
        stages[l].weight.count++, stages[l].bias.count++;
        backward(job->layers + l, stages + l, l > lowest ? stages[l - 1].deltas : (Matrix){0}, batch, step_and_client);
    }
    if (job->clip) step_clipped(job, stages);
    return loss;
}

TUNED static void train_client(const Job *job, Stage *stages, int64_t client) {
    int64_t lowest = 0;
    while (lowest < job->depth && !job->layers[lowest].weight.trains && !job->layers[lowest].bias.trains) lowest++;
    for (Stage *stage = stages; stage < stages + job->depth; stage++) {
        if (stage == stages) begin_first_weight(job, stage, client);
        else begin(&stage->weight, client);
        begin(&stage->bias, client);
    }
    float loss_sum = 0;
    for (int64_t at = client; at < job->steps * job->clients && job->sizes[at]; at += job->clients)
        loss_sum += train_batch(job, stages, lowest, at);
    double squares = 0;
    for (Stage *stage = stages; stage < stages + job->depth; stage++) {
        if (stage->is_factored) squares += factored_finish(&stage->factored, &stage->weight, client);
        else squares += finish(&stage->weight, client);
        squares += finish(&stage->bias, client);
    }
    job->loss_sums[client] = loss_sum;
    /* In float, so that a norm overflows where PyTorch's would. */
    job->norms[client] = sqrtf(squares);
}

/* Returns 0, or 1 if memory ran out. */
static int train_block(const Job *job) {
    Stage *stages = malloc(job->depth * sizeof(Stage));
    Arena arena = {0};
    if (stages) lay_out(&arena, job, stages);
    const size_t bytes = arena.used * sizeof(float);
    arena = (Arena){stages ? aligned_alloc(2 * sizeof(Vector), bytes) : NULL, 0};
    if (arena.memory) {
        memset(arena.memory, 0, bytes);
        lay_out(&arena, job, stages);
        for (int64_t client = 0; client < job->clients; client++) train_client(job, stages, client);
    }
    const int failed = !arena.memory;
    free(arena.memory);
    free(stages);
    return failed;
}

/* A visit's local steps: those of FedAvg and FedProx, and those of algorithms/lippax_adaptive.py. */

#pragma once

#include "network.h"
#include "rows.h"

#define VISITS_ON_PRIOR 3
#define NOISE_FLOOR 0.01f

typedef struct {
    const fedkeel_input *input;
    Plan plan;
    Request request;
    State state;
    Network net;
    int64_t steps, steps_per_epoch;
    float loss, noise; /* the mean over the batches, and the estimate of lippax_adaptive */
} Visit;

/* Runs a statement on each number of the parameters from one `source`: it is number `i` in the request or the plan,
 * and number `at` in its padded `tensor`. */
#define EACH_PARAMETER(net, from, statement) \
    for (const Stage *s_ = (net)->stages; s_ < (net)->stages + (net)->depth; s_++) \
        for (int t_ = 0; t_ < 2; t_++) { \
            const Tensor *tensor = s_->tensors + t_; \
            const Extent e_ = s_->is.slots[t_].source == (from) ? extent_of(&s_->is, t_) : (Extent){0, 0}; \
            for (int64_t r_ = 0, i = s_->is.slots[t_].at; r_ < e_.rows; r_++) \
                for (int64_t at = r_ * tensor->value.stride, end_ = at + e_.columns; at < end_; at++, i++) statement; \
        }

static void load_model(const Visit *v) {
    EACH_PARAMETER(&v->net, FROZEN, tensor->value.at[at] = float_at(v->plan.frozen, i))
    EACH_PARAMETER(&v->net, TRAINED, v->net.value[tensor->place + at] = float_at(v->request.model, i))
}

static void load_row(const Visit *v, int64_t row, float *restrict into) {
    const int64_t width = v->plan.inputs;
    const uint8_t *given = v->input->inputs;
    if (!v->input->inputs_are_bytes) {
        memcpy(into, given + row * width * sizeof(float), width * sizeof(float));
        return;
    }
    const int64_t channels = v->plan.head.byte_channels, plane = width / channels;
    for (int64_t c = 0; c < channels; c++) {
        const float factor = float_at(v->plan.byte_scales, 2 * c), shift = float_at(v->plan.byte_scales, 2 * c + 1);
        for (int64_t i = c * plane; i < (c + 1) * plane; i++) into[i] = factor * given[row * width + i] + shift;
    }
}

static float loss_of(const Visit *v, int64_t row, const float *outputs, float *deltas, float share) {
    const int64_t loss = v->plan.head.loss, width = v->plan.outputs;
    if (loss == CROSS_ENTROPY) return cross_entropy(outputs, width, ((const int32_t *)v->input->targets)[row], deltas, share);
    return target_loss(loss, outputs, width, (const float *)v->input->targets + row * width, deltas, share);
}

/* Adds the next rows' part to the gradient of a batch, and returns the sum of their losses. */
static double add_rows(const Visit *v, Shuffle *shuffle, int64_t rows, int64_t batch) {
    const Network *net = &v->net;
    int64_t chosen[MOST_ROWS_TOGETHER];
    for (int64_t n = 0; n < rows; n++) load_row(v, chosen[n] = next_row(shuffle), from_row(net->stages->inputs, n).at);
    for (int64_t l = 0; l < net->depth; l++) forward(net, net->stages + l, rows);
    const Matrix outputs = net->stages[net->depth - 1].outputs;
    Matrix deltas = {net->deltas[net->depth % 2], outputs.stride};
    double losses = 0;
    for (int64_t n = 0; n < rows; n++) losses += loss_of(v, chosen[n], from_row(outputs, n).at, from_row(deltas, n).at, 1.0f / batch);
    for (int64_t l = net->depth - 1; l >= net->lowest; l--) {
        const Matrix below = {l > net->lowest ? net->deltas[l % 2] : NULL, net->stages[l].inputs.stride};
        backward(net, net->stages + l, deltas, below, rows);
        deltas = below;
    }
    return losses;
}

static void begin_masks(const Visit *v, uint64_t key, int64_t step) {
    if (v->request.head.flags & KEYS_BY_BATCH) key = derive(derive(derive(derive(key, BATCH_PURPOSE), step), DROPOUT_PURPOSE), 0);
    else key = derive(derive(key, DROPOUT_PURPOSE), step);
    uint64_t call = 0;
    for (Stage *s = v->net.stages; s < v->net.stages + v->net.depth; s++)
        if (s->is.kind == DROPOUT) s->masks = s->masks_back = masks_from(derive(key, call++));
}

/* Leaves the gradient of this step's batch, with weight decay, and returns the batch's mean loss. */
static float take_gradient(const Visit *v, Shuffle *shuffle, int64_t step) {
    const Network *net = &v->net;
    const RequestHead *request = &v->request.head;
    const uint64_t key = derive(request->key, 0);
    if (step % v->steps_per_epoch == 0) *shuffle = (Shuffle){derive(key, step / v->steps_per_epoch), net->window, v->input->rows, 0};
    begin_masks(v, key, step);
    const int in_half = request->flags & HALF_STEPS;
    for (int64_t i = 0; in_half && i < net->size; i++) net->point[i] = rounded_to_half(net->value[i]);
    memset(net->gradient, 0, net->size * sizeof(float));
    const int64_t batch = least(request->batch_size, shuffle->rows - shuffle->taken);
    double losses = 0;
    for (int64_t done = 0; done < batch; done += net->together) losses += add_rows(v, shuffle, least(net->together, batch - done), batch);
    const float decay = request->weight_decay;
    for (int64_t i = 0; decay && i < net->size; i++) net->gradient[i] += decay * net->value[i];
    for (int64_t i = 0; in_half && i < net->size; i++) net->gradient[i] = rounded_to_half(net->gradient[i]);
    return losses / batch;
}

/* Beside the loss, the objective's gradient at y is `pull y + offset`. */
static void set_offset(const Visit *v, float momentum) {
    const float pull = v->request.head.pull;
    const Request *r = &v->request;
    if (!v->net.offset) return;
    EACH_PARAMETER(&v->net, TRAINED, v->net.offset[tensor->place + at] =
                   (r->last_step ? momentum * float_at(r->last_step, i) : 0) - pull * float_at(r->model, i))
}

/* Remembers the norm of the visit's first gradient, and gives the variance of those that it remembers. */
static float estimate_noise(State *state, float norm, float prior) {
    memmove(state->norms + 1, state->norms, (VISITS_REMEMBERED - 1) * sizeof(float));
    state->norms[0] = norm;
    if (++state->visits <= VISITS_ON_PRIOR) return prior;
    const int count = least(state->visits, VISITS_REMEMBERED);
    double mean = 0, variance = 0;
    for (int i = 0; i < count; i++) mean += (double)state->norms[i] / count;
    for (int i = 0; i < count; i++) variance += (state->norms[i] - mean) * (state->norms[i] - mean) / count;
    return variance;
}

static void train(Visit *v) {
    const Network *net = &v->net;
    const RequestHead *r = &v->request.head;
    const Optimizer rule = {r->flags & ADAM, r->flags & NESTEROV, r->momentum, r->beta1, r->beta2, r->decoupled_decay};
    const Stretch all = {net->value, net->first, net->second, net->gradient, net->offset, net->size, r->pull};
    const int is_lippax = r->method == LIPPAX_ADAPTIVE;
    Shuffle shuffle = {0};
    double lr = r->lr, losses = 0;
    load_model(v);
    if (!is_lippax) set_offset(v, 0);
    for (int64_t step = 0; step < v->steps; step++) {
        losses += take_gradient(v, &shuffle, step);
        /* A descent clips the gradient of its whole objective, and lippax_adaptive only its operator. */
        if (is_lippax) clip_to(r->gradient_clip, net->gradient, net->size);
        const double ratio = !is_lippax && r->gradient_clip ? r->gradient_clip / sqrt(direction_squares(all)) : 1;
        if (is_lippax && step == 0) {
            v->noise = estimate_noise(&v->state, norm_of(net->gradient, net->size), r->noise_prior);
            if (v->state.visits < r->round) lr *= sqrt((double)v->state.visits / r->round);
            set_offset(v, v->noise / (v->noise + NOISE_FLOOR));
        }
        optimizer_step(&rule, all, lr, ratio > 1 ? 1 : ratio, step + 1);
    }
    v->loss = losses / v->steps;
}

static void write_residual(const Visit *v, float *residual) {
    const float divisor = 1 + v->request.head.decay * (v->request.head.round - 1);
    EACH_PARAMETER(&v->net, TRAINED, residual[i] = (v->net.value[tensor->place + at] - float_at(v->request.model, i)) / divisor)
}

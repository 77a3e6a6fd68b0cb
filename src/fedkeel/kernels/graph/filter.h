/* A convolution. A Linear layer is one too: of a single position, or of all those of a flattened image. */

#pragma once

#include "node.h"

typedef struct {
    int64_t inputs, input_stride, taps, bordered_size; /* the last is for one example */
    float *bordered, *bordered_deltas;                 /* the input, with its border of zeros */
    int32_t *origins;                                  /* where in that each position's patch starts */
    int32_t *within;                                   /* and where in a patch each number of a filter is */
    float *forward, *backward, *gradient;              /* the weights in strips, for each pass */
} Filter;

static int64_t bordered_side(const Window *w, int axis) { return w->image[axis] + 2 * w->padding[axis]; }

static Filter filter_space(Room *room, const Window *w, const Node *input, int64_t outputs, int64_t batch) {
    const int64_t line = bordered_side(w, 1) * input->stride, positions = w->result[0] * w->result[1];
    Filter f = {input->channels, input->stride, w->size[0] * w->size[1], bordered_side(w, 0) * line};
    f.bordered = take(room, batch * f.bordered_size);
    f.bordered_deltas = take(room, batch * f.bordered_size);
    f.origins = take(room, batch * positions);
    f.within = take(room, f.taps * f.inputs);
    f.forward = take(room, f.taps * f.inputs * whole_strips(outputs));
    f.gradient = take(room, f.taps * f.inputs * whole_strips(outputs));
    f.backward = take(room, f.taps * whole_strips(f.inputs) * outputs);
    for (int64_t i = 0; room->memory && i < batch * positions; i++) {
        const int64_t y = i % positions / w->result[1], x = i % w->result[1];
        f.origins[i] = i / positions * f.bordered_size + y * w->stride[0] * line + x * w->stride[1] * input->stride;
    }
    for (int64_t k = 0; room->memory && k < f.taps * f.inputs; k++) {
        const int64_t y = k / f.inputs / w->size[1], x = k / f.inputs % w->size[1];
        f.within[k] = y * w->dilation[0] * line + x * w->dilation[1] * input->stride + k % f.inputs;
    }
    return f;
}

/* PyTorch holds a weight as [outputs, inputs, taps]. */
TUNED static void pack_weights(const Filter *f, const float *weight, int64_t outputs) {
    const int64_t length = f->taps * f->inputs, strips = whole_strips(f->inputs) / STRIP;
    for (int64_t o = 0; o < outputs; o++)
        for (int64_t tap = 0; tap < f->taps; tap++) {
            float *restrict forward = f->forward + (o / STRIP * length + tap * f->inputs) * STRIP + o % STRIP;
            float *restrict backward = f->backward + (tap * strips * outputs + o) * STRIP;
            for (uint64_t c = 0; c < (uint64_t)f->inputs; c++)
                forward[c * STRIP] = backward[c / STRIP * outputs * STRIP + c % STRIP] = weight[o * length + c * f->taps + tap];
        }
}

/* Copy the input inside its border, or add the deltas from there to the input's. */
TUNED static void cross_border(const Filter *f, const Window *w, float *plain, int64_t batch, int inwards) {
    const int64_t line = bordered_side(w, 1) * f->input_stride, length = w->image[1] * f->input_stride;
    for (int64_t n = 0; n < batch; n++)
        for (int64_t y = 0; y < w->image[0]; y++, plain += length) {
            const int64_t at = n * f->bordered_size + (y + w->padding[0]) * line + w->padding[1] * f->input_stride;
            if (inwards) memcpy(f->bordered + at, plain, length * sizeof(float));
            else add_to(plain, f->bordered_deltas + at, length);
        }
}

/* The parameters' gradients, from deltas of `outputs` channels for `rows` positions. */
TUNED static void filter_gradients(const Filter *f, const Node *node, const float *deltas, int64_t outputs, int64_t rows) {
    const int64_t length = f->taps * f->inputs, stride = whole_strips(outputs);
    if (node->bias_gradient) memset(node->bias_gradient, 0, outputs * sizeof(float));
    for (int64_t r = 0; node->bias_gradient && r < rows; r++) add_to(node->bias_gradient, deltas + r * stride, outputs);
    if (!node->weight_gradient) return;
    product((Product){f->gradient, every(stride), f->bordered, listed(f->within), listed(f->origins),
                      deltas, stride, STRIP, length, rows, outputs, 0});
    for (int64_t first = 0; first < outputs; first += LANES)
        for (int64_t c = 0; c < f->inputs; c++)
            for (int64_t tap = 0; tap < f->taps; tap++)
                for (int64_t o = first; o < first + LANES && o < outputs; o++)
                    node->weight_gradient[o * length + c * f->taps + tap] = f->gradient[(tap * f->inputs + c) * stride + o];
}

TUNED static void filter_forward(Node *node, const Node *source, int64_t batch) {
    const Filter *f = node->scratch;
    const int64_t rows = batch * node->positions, length = f->taps * f->inputs;
    pack_weights(f, node->weight, node->channels);
    cross_border(f, &node->window, source->values, batch, 1);
    product((Product){node->values, every(node->stride), f->bordered, listed(f->origins), listed(f->within),
                      f->forward, STRIP, length * STRIP, rows, length, node->channels, 0});
    for (int64_t r = 0; node->bias && r < rows; r++) add_to(node->values + r * node->stride, node->bias, node->channels);
}

TUNED static void filter_backward(Node *node, Node *source, int64_t batch) {
    const Filter *f = node->scratch;
    const int64_t outputs = node->channels, few = 1 + DEPTH_AT_ONCE / node->positions;
    filter_gradients(f, node, node->deltas, outputs, batch * node->positions);
    if (source->kind == INPUT) return;
    /* A few examples at a time, so that what every tap adds to stays in the cache. */
    for (int64_t first = 0; first < batch; first += few) {
        const int64_t count = batch - first < few ? batch - first : few;
        memset(f->bordered_deltas, 0, count * f->bordered_size * sizeof(float));
        for (int64_t tap = 0; tap < f->taps; tap++)
            product((Product){f->bordered_deltas + f->within[tap * f->inputs], listed(f->origins),
                              node->deltas + first * node->positions * node->stride, every(node->stride), every(1),
                              f->backward + tap * f->input_stride * outputs, STRIP, outputs * STRIP,
                              count * node->positions, outputs, f->inputs, 1});
        cross_border(f, &node->window, reach(source, batch) + first * source->positions * source->stride, count, 0);
    }
}

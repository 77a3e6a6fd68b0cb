/* An LSTM's steps through time. Its source is the input's part of the four gates, in PyTorch's order. */

#pragma once

#include "filter.h"

typedef struct {
    Filter filter; /* whose input is, at each position, the output of the one before */
    float *gates, *cells, *squashed_cells, *carried;
} Recurrence;

static Recurrence recurrence_space(Room *room, const Node *node, int64_t batch) {
    const int64_t size = batch * node->positions * node->stride;
    Recurrence r = {filter_space(room, &node->window, node, 4 * node->channels, batch)};
    r.gates = take(room, 4 * size);
    r.cells = take(room, size);
    r.squashed_cells = take(room, size);
    r.carried = take(room, batch * node->stride);
    return r;
}

/* exp(-x) is 2^n exp(rest), and the rest is small enough for seven terms of Taylor's series. NaN stays NaN. */
TILE Vector sigmoid(Vector x) {
    const Vector limit = (Vector){0} + 80, rounder = (Vector){0} + 0x1.8p23f;
    x = where(x > limit, -limit, where(x < -limit, limit, -x));
    const Vector rounded = x * 1.44269504f + rounder, n = rounded - rounder;
    const Vector rest = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vector series = rest * (1.0f / 720) + 1.0f / 120;
    series = (((series * rest + 1.0f / 24) * rest + 1.0f / 6) * rest + 0.5f) * rest + 1;
    return 1 / (1 + (series * rest + 1) * (Vector)(((Integers)rounded - (Integers)rounder + 127) << 23));
}

/* tanh. Near zero the subtraction would lose digits, so there it is a series. */
TILE Vector squash(Vector x) {
    const Vector square = x * x;
    return where(square < 0.01f, x + x * square * (square * (2.0f / 15) - 1.0f / 3), 2 * sigmoid(2 * x) - 1);
}

#define EACH_CELL \
    for (int64_t n = 0; n < batch; n++) for (int64_t v = 0, row = n * length + t, at = row * width; v < width; v++, at++)

TUNED static void recurrence_forward(Node *node, const Node *source, int64_t batch) {
    const Recurrence *r = node->scratch;
    const int64_t length = node->positions, h = node->channels, width = h / LANES;
    Vector *outputs = (Vector *)node->values, *previous = (Vector *)r->filter.bordered;
    Vector *cells = (Vector *)r->cells, *squashed = (Vector *)r->squashed_cells;
    pack_weights(&r->filter, node->weight, 4 * h);
    for (int64_t t = 0; t < length; t++) {
        product((Product){r->gates + t * 4 * h, every(length * 4 * h), r->filter.bordered + t * h, every(length * h), every(1),
                          r->filter.forward, STRIP, h * STRIP, batch, h, 4 * h, 0});
        EACH_CELL {
            Vector *gates = (Vector *)r->gates + 4 * row * width + v, gate[4];
            UNROLLED for (int g = 0; g < 4; g++) {
                Vector sum = gates[g * width] + ((Vector *)source->values)[(4 * row + g) * width + v];
                if (node->bias) sum += ((const Vector *)node->bias)[g * width + v];
                gates[g * width] = gate[g] = g == 2 ? squash(sum) : sigmoid(sum);
            }
            cells[at] = gate[0] * gate[2];
            if (t) cells[at] += gate[1] * cells[at - width];
        }
        EACH_CELL {
            squashed[at] = squash(cells[at]);
            outputs[at] = ((Vector *)r->gates)[(4 * row + 3) * width + v] * squashed[at];
            if (t + 1 < length) previous[at + width] = outputs[at];
        }
    }
}

TUNED static void recurrence_backward(Node *node, Node *source, int64_t batch) {
    const Recurrence *r = node->scratch;
    const int64_t length = node->positions, h = node->channels, width = h / LANES;
    const Vector *cells = (Vector *)r->cells, *squashed = (Vector *)r->squashed_cells;
    Vector *carried = memset(r->carried, 0, batch * h * sizeof(float));
    source->reached = 1; /* nothing else reads it */
    for (int64_t t = length - 1; t >= 0; t--) {
        EACH_CELL {
            const Vector *gates = (Vector *)r->gates + 4 * row * width + v, delta = ((Vector *)node->deltas)[at];
            const Vector in = gates[0], forget = gates[width], fresh = gates[2 * width], out = gates[3 * width];
            const Vector cell = carried[n * width + v] + delta * out * (1 - squashed[at] * squashed[at]);
            Vector *below = (Vector *)source->deltas + 4 * row * width + v;
            below[0] = cell * fresh * in * (1 - in);
            below[width] = (Vector){0};
            if (t) below[width] = cell * cells[at - width] * forget * (1 - forget);
            below[2 * width] = cell * in * (1 - fresh * fresh);
            below[3 * width] = delta * squashed[at] * out * (1 - out);
            carried[n * width + v] = cell * forget;
        }
        if (t) product((Product){node->deltas + (t - 1) * h, every(length * h), source->deltas + t * 4 * h, every(length * 4 * h),
                                 every(1), r->filter.backward, STRIP, 4 * h * STRIP, batch, 4 * h, h, 1});
    }
    filter_gradients(&r->filter, node, source->deltas, 4 * h, batch * length);
}

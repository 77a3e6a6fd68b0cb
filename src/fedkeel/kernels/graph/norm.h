/* BatchNorm and GroupNorm. Both start from each example's means over its positions, channel by channel, and differ
 * only in which of those they pool. */

#pragma once

#include <math.h>

#include "node.h"

/* A number for each example and channel. */
typedef struct {
    float *mean, *inverse_deviation, *first, *second;
} Norm;

static Norm norm_space(Room *room, const Node *node, int64_t batch) {
    float *each[4];
    for (int i = 0; i < 4; i++) each[i] = take(room, batch * node->stride);
    return (Norm){each[0], each[1], each[2], each[3]};
}

#define EACH_CHANNEL for (int64_t n = 0, at; n < batch; n++) for (int64_t c = 0; at = n * node->stride + c, c < node->channels; c++)
#define EACH_VECTOR for (int64_t n = 0, at; n < batch; n++) for (int64_t c = 0; at = n * node->stride + c, c < node->stride; c += LANES)
#define EACH_POSITION for (int64_t i = n * size + c, end = (n + 1) * size, step = node->stride; i < end; i += step)
#define AT(floats, i) (*(Vector *)((floats) + (i)))

/* Replace each number by the mean of those that are normalised together with it. */
static void pool_sets(const Node *node, float *numbers, int64_t batch) {
    const int64_t members = node->groups ? node->channels / node->groups : batch, step = node->groups ? 1 : node->stride;
    EACH_CHANNEL {
        if (node->groups ? c % members : n) continue;
        double sum = 0;
        for (int64_t m = 0; m < members; m++) sum += numbers[at + m * step];
        for (int64_t m = 0; m < members; m++) numbers[at + m * step] = sum / members;
    }
}

TUNED static void norm_forward(Node *node, const Node *source, int64_t batch) {
    const Norm s = *(Norm *)node->scratch;
    const int64_t size = node->positions * node->stride, count = batch * node->positions;
    float *x = source->values, *y = node->values, positions = node->positions;
    EACH_VECTOR {
        Vector mean = {0}, squares = {0};
        EACH_POSITION mean += AT(x, i);
        mean /= positions;
        EACH_POSITION squares += (AT(x, i) - mean) * (AT(x, i) - mean);
        AT(s.mean, at) = AT(s.first, at) = mean, AT(s.second, at) = squares / positions;
    }
    pool_sets(node, s.mean, batch);
    EACH_CHANNEL s.second[at] += (s.first[at] - s.mean[at]) * (s.first[at] - s.mean[at]);
    pool_sets(node, s.second, batch);
    for (int64_t c = 0; node->running_mean && c < node->channels; c++) {
        node->running_mean[c] += node->momentum * (s.mean[c] - node->running_mean[c]);
        node->running_variance[c] += node->momentum * (s.second[c] * count / (count - 1) - node->running_variance[c]);
    }
    EACH_CHANNEL {
        s.inverse_deviation[at] = 1 / sqrtf(s.second[at] + node->epsilon);
        s.first[at] = s.inverse_deviation[at] * (node->weight ? node->weight[c] : 1);
        s.second[at] = node->bias ? node->bias[c] : 0;
    }
    EACH_VECTOR {
        const Vector mean = AT(s.mean, at), scale = AT(s.first, at), shift = AT(s.second, at);
        EACH_POSITION AT(y, i) = (AT(x, i) - mean) * scale + shift;
    }
}

TUNED static void norm_backward(Node *node, Node *source, int64_t batch) {
    const Norm s = *(Norm *)node->scratch;
    const int64_t size = node->positions * node->stride;
    float *x = source->values, *deltas = node->deltas;
    EACH_VECTOR {
        Vector sum = {0}, moment = {0}, mean = AT(s.mean, at);
        EACH_POSITION sum += AT(deltas, i), moment += AT(deltas, i) * (AT(x, i) - mean);
        AT(s.first, at) = sum, AT(s.second, at) = moment * AT(s.inverse_deviation, at);
    }
    EACH_CHANNEL {
        if (node->bias_gradient) node->bias_gradient[c] = s.first[at] + (n ? node->bias_gradient[c] : 0);
        if (node->weight_gradient) node->weight_gradient[c] = s.second[at] + (n ? node->weight_gradient[c] : 0);
        const float share = (node->weight ? node->weight[c] : 1) / node->positions;
        s.first[at] *= share, s.second[at] *= share;
    }
    if (source->kind == INPUT) return;
    pool_sets(node, s.first, batch);
    pool_sets(node, s.second, batch);
    EACH_CHANNEL {
        const float inverse = s.inverse_deviation[at];
        s.first[at] *= inverse, s.second[at] *= inverse * inverse;
        s.inverse_deviation[at] *= node->weight ? node->weight[c] : 1;
    }
    float *below = reach(source, batch);
    EACH_VECTOR {
        const Vector mean = AT(s.mean, at), scale = AT(s.inverse_deviation, at), level = AT(s.first, at), tilt = AT(s.second, at);
        EACH_POSITION AT(below, i) += AT(deltas, i) * scale - level - (AT(x, i) - mean) * tilt;
    }
}

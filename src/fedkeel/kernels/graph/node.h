/* One layer of a traced network. nodes.py mirrors the structs, field for field.
 *
 * Every layer's result is a matrix with a column for each channel, and a row for each position of each example. */

#pragma once

#include "product.h"

enum { INPUT, COPY, FILTER, NORM, MAX_POOL, MEAN, LAST_POSITION, EMBEDDING, RECURRENCE };

/* Each pair is (height, width). */
typedef struct {
    int64_t image[2], size[2], stride[2], padding[2], dilation[2], result[2];
} Window;

typedef struct {
    int64_t kind, source, positions, channels;
    int64_t addend, relu; /* after the layer's own work: another node to add, or -1; then perhaps a ReLU */
    int64_t groups;       /* of a norm; 0 for BatchNorm */
    double momentum, epsilon;
    Window window;
    /* Any of these may be NULL. A frozen parameter has no gradient. */
    const float *weight, *bias;
    float *weight_gradient, *bias_gradient, *running_mean, *running_variance;
    /* `lay_out` fills in the rest. */
    float *values, *deltas;
    int64_t stride, reached;
    void *scratch;
} Node;

/* Hands out zeroed memory. With none yet, it only adds up how much is needed. */
typedef struct {
    float *memory;
    int64_t used;
} Room;

static void *take(Room *room, int64_t floats) {
    room->used += whole_strips(floats);
    return room->memory ? room->memory + room->used - whole_strips(floats) : NULL;
}

static void *keep(Room *room, const void *scratch, size_t bytes) {
    void *kept = take(room, bytes / sizeof(float));
    return kept ? memcpy(kept, scratch, bytes) : NULL;
}

/* A node's deltas, for a later node to add its share to. */
static float *reach(Node *node, int64_t batch) {
    if (!node->reached) memset(node->deltas, 0, batch * node->positions * node->stride * sizeof(float));
    node->reached = 1;
    return node->deltas;
}

TILE void add_to(float *restrict sum, const float *restrict term, int64_t count) {
    for (int64_t i = 0; i < count; i++) sum[i] += term[i];
}

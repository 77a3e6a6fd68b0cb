/* What Python hands over. structs.py mirrors these, field for field. */

#pragma once

#include <stdint.h>

#include "products.h" /* first, for its TUNED */

#include "optimizer.h"

/* A weight, or a bias as a matrix of one row. */
typedef struct {
    int64_t rows, columns; /* no rows: the layer has no such parameter */
    int64_t wide_at;       /* where it starts in a model's vector */
    int64_t narrow_at;     /* and in a shift or a move, which within a subspace are shorter */
    int64_t rank;
    const float *basis; /* rank by columns, or NULL outside a subspace */
    int64_t trains;
    double rate, pull;
    float *first, *second, *count; /* the optimiser's state, client by client, or NULL where none is kept */
} Parameter;

/* Each pair is (height, width). Without pooling, the window and its stride are 1. */
typedef struct {
    int64_t channels; /* 0 for a Linear layer */
    int64_t image[2], filter[2], stride[2], padding[2], dilation[2], convolved[2];
    int64_t window[2], window_stride[2], pooled[2];
} Geometry;

/* A Linear layer, or a convolution and its max pooling; then perhaps a ReLU, and perhaps dropout. */
typedef struct {
    Parameter weight, bias;
    int64_t inputs, outputs; /* numbers for each row of a batch */
    int64_t relu;
    Geometry geometry;
    double dropout;
    int64_t dropped_together;   /* how many neighbouring numbers share one draw */
    const uint64_t *generators; /* the four words of state for each step and client */
} Layer;

enum { CROSS_ENTROPY, SQUARED_ERROR, BINARY_CROSS_ENTROPY };

typedef struct {
    const Layer *layers;
    int64_t depth, loss;
    const void *x, *y;
    int64_t x_is_bytes;
    /* Client i's batch at step s is the `sizes[s, i]` rows named from `order[begins[s, i]]` on. */
    const int64_t *order, *begins, *sizes;
    int64_t ordered_rows, clients, steps, widest_batch;
    int64_t most_factored_rows; /* a client that sees no more has its first layer factored */
    const double *lr;
    Optimizer optimizer;
    double weight_decay, clip; /* a clip of 0 is none */
    /* A stride of 0 means that all clients share the vector. shift may be NULL. */
    const float *start, *anchor, *shift;
    int64_t start_stride, anchor_stride, shift_stride;
    float *moves, *norms, *loss_sums; /* the norms are those of the moves */
    int64_t moves_stride;
} Job;

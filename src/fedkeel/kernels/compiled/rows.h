/* The clients' rows: gathering a batch of them, and their losses. */

#pragma once

#include <math.h>
#include <string.h>

#include "job.h"

#define ROWS_AHEAD 4

static inline int64_t row_bytes(const Job *job) { return job->layers->inputs * (job->x_is_bytes ? 1 : sizeof(float)); }

/* The rows are scattered in memory, so each is asked for before it is needed. */
TILE void prefetch_row(const Job *job, int64_t position) {
    if (position >= job->ordered_rows) return;
    const int64_t row = job->order[position], targets = job->layers[job->depth - 1].outputs;
    const int64_t target_bytes = job->loss == CROSS_ENTROPY ? sizeof(int64_t) : targets * sizeof(float);
    prefetch((const uint8_t *)job->y + row * target_bytes, target_bytes);
    prefetch((const uint8_t *)job->x + row * row_bytes(job), row_bytes(job));
}

TUNED static void gather(const Job *job, Matrix inputs, int64_t step_and_client) {
    const int64_t begin = job->begins[step_and_client], width = job->layers->inputs, bytes = row_bytes(job);
    for (int64_t i = 0; i < job->sizes[step_and_client]; i++) {
        float *restrict row = from_row(inputs, i).at;
        const uint8_t *restrict given = (const uint8_t *)job->x + job->order[begin + i] * bytes;
        prefetch_row(job, begin + i + ROWS_AHEAD);
        if (job->x_is_bytes) for (int64_t c = 0; c < width; c++) row[c] = given[c] * (1 / 255.0f);
        else memcpy(row, given, bytes);
    }
}

/* e^x for x up to 0, to within rounding: 2^n times Taylor's polynomial at x - n log 2. Below -87 it is 0. */
TILE Vector exponential(Vector x) {
    const Integers vanishes = x < -87.0f;
    const Vector shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vector sum = r * (1.0f / 5040) + 1.0f / 720;
    sum = ((((((sum * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1) * r) + 1;
    /* Adding that large number rounded n, and left it in the lowest bits. A NaN's bits could overflow with a sign. */
    typedef uint32_t Unsigned __attribute__((vector_size(sizeof(Vector))));
    const Unsigned power = (((Unsigned)shifted + 127) & 255) << 23;
    return where(vanishes, (Vector){0}, sum * (Vector)power);
}

TILE float cross_entropy(const float *outputs, int64_t width, int64_t label, float *deltas, float share) {
    static const int32_t COUNTING[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Integers lane;
    memcpy(&lane, COUNTING, sizeof lane);
    float top = outputs[0];
    for (int64_t c = 1; c < width; c++) top = outputs[c] > top ? outputs[c] : top;
    Vector sums = {0};
    for (int32_t c = 0; c < width; c += LANES) {
        const Vector powers = exponential(*(const Vector *)(outputs + c) - top);
        sums += *(Vector *)(deltas + c) = where(lane + c < (int32_t)width, powers, (Vector){0});
    }
    const float total = sum_of_lanes(sums);
    for (int32_t c = 0; c < width; c += LANES) {
        const Vector shares = *(Vector *)(deltas + c) / total;
        const Vector delta = where(lane + c == (int32_t)label, shares - 1, shares) * share;
        *(Vector *)(deltas + c) = where(lane + c < (int32_t)width, delta, (Vector){0});
    }
    return logf(total) + (top - outputs[label]);
}

/* For the losses that have a target for each output. */
TILE float target_loss(int64_t loss, const float *outputs, int64_t width, const float *targets, float *deltas, float share) {
    float total = 0;
    for (int64_t c = 0; c < width; c++) {
        const float z = outputs[c], y = targets[c];
        const int squared = loss == SQUARED_ERROR;
        total += squared ? (z - y) * (z - y) : fmaxf(z, 0) + log1pf(expf(-fabsf(z))) - z * y;
        deltas[c] = (squared ? 2 * (z - y) : 1 / (1 + expf(-z)) - y) * share / width;
    }
    return total / width;
}

/* One row's loss. Its gradient, times `share`, goes to deltas. */
TILE float row_loss(const Job *job, int64_t row, const float *outputs, float *deltas, float share) {
    const int64_t width = job->layers[job->depth - 1].outputs;
    if (job->loss == CROSS_ENTROPY) return cross_entropy(outputs, width, ((const int64_t *)job->y)[row], deltas, share);
    return target_loss(job->loss, outputs, width, (const float *)job->y + row * width, deltas, share);
}

/* The batch's mean loss, with its gradient in deltas. */
TUNED NOT_INLINED static float batch_loss(const Job *job, Matrix outputs, Matrix deltas, int64_t step_and_client) {
    const int64_t begin = job->begins[step_and_client], batch = job->sizes[step_and_client];
    double loss = 0;
    for (int64_t i = 0; i < batch; i++) {
        /* Memory is idle during this, so the start of the next batch is fetched. */
        if (i < 4 * ROWS_AHEAD) prefetch_row(job, begin + batch + i);
        loss += row_loss(job, job->order[begin + i], from_row(outputs, i).at, from_row(deltas, i).at, 1.0f / batch);
    }
    return loss / batch;
}

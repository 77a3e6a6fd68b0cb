/* Pooling one row, wherever in the chain it stands. Max pooling is the kernels', on a plane with a border. */

#pragma once

#include "convolution.h"
#include "plan.h"

/* Of one channel. */
static Geometry pooling_geometry(const PlannedLayer *l) {
    return (Geometry){.channels = 1, .image = {l->in[1], l->in[2]}, .padding = {l->padding[0], l->padding[1]},
                      .convolved = {bordered(l, 0), bordered(l, 1)}, .window_stride = {l->stride[0], l->stride[1]},
                      .pooled = {l->out[1], l->out[2]}};
}

static void max_pool(const PlannedLayer *l, float *plane, float *inputs, float *outputs, int32_t *winners) {
    const Geometry g = pooling_geometry(l);
    const int64_t image = l->in[1] * l->in[2], area = l->out[1] * l->out[2];
    for (int64_t i = 0; i < g.convolved[0] * g.convolved[1]; i++) plane[i] = -INFINITY;
    for (int64_t c = 0; c < l->in[0]; c++) {
        copy_inside_border(&g, plane, inputs + c * image, 1);
        pool(&g, plane, 0, outputs + c * area, winners + c * area, l->window[0], l->window[1], l->stride[1]);
    }
}

static void max_pool_back(const PlannedLayer *l, float *plane, const float *deltas, const int32_t *winners, float *below) {
    const Geometry g = pooling_geometry(l);
    const int64_t image = l->in[1] * l->in[2], area = l->out[1] * l->out[2];
    for (int64_t c = 0; c < l->in[0]; c++) {
        memset(plane, 0, g.convolved[0] * g.convolved[1] * sizeof(float));
        for (int64_t i = c * area; i < (c + 1) * area; i++) plane[winners[i]] += deltas[i];
        copy_inside_border(&g, plane, below + c * image, 0);
    }
}

/* The inputs along one axis that an output is the mean of, and their count with any padding that counts. */
typedef struct {
    int64_t begin, end, count;
} Span;

static Span span_of(const PlannedLayer *l, int axis, int64_t at) {
    const int64_t size = l->in[axis + 1], parts = l->out[axis + 1];
    Span span;
    if (l->kind == ADAPTIVE_POOL) {
        span.begin = at * size / parts;
        span.end = ((at + 1) * size + parts - 1) / parts;
    } else {
        const int64_t first = at * l->stride[axis] - l->padding[axis];
        span.begin = first < 0 ? 0 : first;
        span.end = least(first + l->window[axis], size);
    }
    const int counts_padding = l->kind == AVERAGE_POOL && l->numbers[0];
    span.count = counts_padding ? l->window[axis] : span.end - span.begin;
    return span;
}

/* Either takes the means of `image`, or spreads their deltas over it. */
static void average_pool(const PlannedLayer *l, float *image, float *means, int spreading) {
    const int64_t width = l->in[2], area = l->in[1] * width, pooled = l->out[1] * l->out[2];
    if (spreading) memset(image, 0, l->in[0] * area * sizeof(float));
    for (int64_t at = 0; at < pooled; at++) {
        const Span down = span_of(l, 0, at / l->out[2]), across = span_of(l, 1, at % l->out[2]);
        const float count = down.count * across.count;
        for (int64_t c = 0; c < l->in[0]; c++) {
            const float share = spreading ? means[c * pooled + at] / count : 0;
            float total = 0;
            for (int64_t y = down.begin; y < down.end; y++) {
                float *line = image + c * area + y * width;
                if (spreading) for (int64_t x = across.begin; x < across.end; x++) line[x] += share;
                else total += sum_of(line + across.begin, across.end - across.begin);
            }
            if (!spreading) means[c * pooled + at] = total / count;
        }
    }
}

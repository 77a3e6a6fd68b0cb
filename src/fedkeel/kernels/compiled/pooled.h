/* A pooled convolution whose channels fill whole vectors, with each pixel's channels side by side.
 *
 * A line of a patch is then a stretch of the image, so no patches are cut. Pooling, ReLU and dropout leave most
 * deltas zero, and the backward pass visits only the rest. */

#pragma once

#include "convolution.h"

typedef struct {
    Matrix pixels, pixel_deltas;             /* a row for each pixel of the padded image */
    Matrix taps;                             /* a row for each number of a filter, in the order of `pixels` */
    Matrix filters, filter_gradient;         /* the transpose of that */
    Matrix convolved, live_deltas, live_at; /* a row for each position; a filter's nonzero deltas, and their pixels */
} Pooled;

static int is_pooled(const Geometry *g) {
    return g->channels && g->channels % LANES == 0 && g->dilation[0] * g->dilation[1] == 1 &&
           g->window_stride[0] * g->window_stride[1] >= 4;
}

static Pooled pooled_space(Arena *arena, const Layer *layer) {
    const Geometry *g = &layer->geometry;
    const int64_t filters = layer->weight.rows, length = layer->weight.columns;
    Pooled p = {.pixels = allocate(arena, padded_side(g, 0) * padded_side(g, 1), g->channels)};
    p.pixel_deltas = allocate(arena, padded_side(g, 0) * padded_side(g, 1), g->channels);
    p.taps = allocate(arena, length, filters);
    p.filters = allocate(arena, filters, length);
    p.filter_gradient = allocate(arena, filters, length);
    p.convolved = allocate(arena, g->convolved[0] * g->convolved[1], filters);
    p.live_deltas = allocate(arena, 1, g->pooled[0] * g->pooled[1]);
    p.live_at = allocate(arena, 1, g->pooled[0] * g->pooled[1]);
    return p;
}

TILE void swap_channels(const Geometry geometry, float *restrict pixels, float *restrict image, int into_pixels) {
    const Geometry *g = &geometry;
    const int64_t area = g->image[0] * g->image[1];
    for (int64_t y = 0; y < g->image[0]; y++) {
        float *line = pixels + ((y + g->padding[0]) * padded_side(g, 1) + g->padding[1]) * g->channels;
        for (int64_t first = 0; first < g->channels; first += LANES)
            for (int64_t x = 0; x < g->image[1]; x++)
                for (int c = 0; c < LANES; c++) {
                    float *pixel = line + x * g->channels + first + c;
                    float *plain = image + (first + c) * area + y * g->image[1] + x;
                    if (into_pixels) *pixel = *plain;
                    else *plain = *pixel;
                }
    }
}

/* Where a filter's k-th number lies once channels come last. */
static inline int64_t tap_of(const Geometry *g, int64_t k) {
    const int64_t area = g->filter[0] * g->filter[1];
    return k % area * g->channels + k / area;
}

/* A winner here is the first pixel of the patch that won. Of equal numbers the first wins, as in PyTorch. */
TUNED static void pool_pixels(const Geometry geometry, Matrix convolved, const float *biases, int64_t filters,
                              float *restrict out, int32_t *restrict winners) {
    const Geometry *g = &geometry;
    const int64_t area = g->pooled[0] * g->pooled[1];
    for (int64_t p = 0; p < area; p++) {
        const int64_t top = p / g->pooled[1] * g->window_stride[0], left = p % g->pooled[1] * g->window_stride[1];
        for (int64_t first = 0; first < filters; first += LANES) {
            Vector best = *vector_at(convolved, top * g->convolved[1] + left, first);
            Integers winner = {0};
            for (int64_t y = top; y < top + g->window[0]; y++)
                for (int64_t x = left; x < left + g->window[1]; x++) {
                    const Vector value = *vector_at(convolved, y * g->convolved[1] + x, first);
                    const Integers wins = (value > best) | -(y == top && x == left);
                    const int32_t pixel = y * g->stride[0] * padded_side(g, 1) + x * g->stride[1];
                    winner = (wins & pixel) | (~wins & winner);
                    best = where(wins, value, best);
                }
            for (int64_t f = first; f < first + LANES && f < filters; f++) {
                out[f * area + p] = best[f - first] + biases[f];
                winners[f * area + p] = winner[f - first];
            }
        }
    }
}

TUNED static void convolve_pooled(const Layer *layer, const Workspace *space, const Pooled *p, const Held *weight,
                                  const Held *bias, Matrix inputs, Matrix outputs, int64_t batch) {
    const Geometry *g = &layer->geometry;
    const int64_t filters = weight->is.rows, line = g->filter[1] * g->channels, width = padded_side(g, 1);
    multiply(weight, by_rows(space->identity), space->filters, filters);
    if (bias->is.rows) multiply(bias, ONES, space->biases, 1);
    for (int64_t k = 0; k < weight->is.columns; k++)
        for (int64_t f = 0, tap = tap_of(g, k); f < filters; f++)
            p->taps.at[tap * p->taps.stride + f] = p->filters.at[f * p->filters.stride + tap] =
                space->filters.at[f * space->filters.stride + k];
    for (int64_t n = 0; n < batch; n++) {
        swap_channels(*g, p->pixels.at, inputs.at + n * inputs.stride, 1);
        for (int64_t i = 0; i < g->filter[0]; i++)
            for (int64_t y = 0; y < g->convolved[0]; y++) {
                const Factors lines = {from_row(p->pixels, (y * g->stride[0] + i) * width).at, g->stride[1] * g->channels, 1};
                const Matrix out = from_row(p->convolved, y * g->convolved[1]);
                blend((Blend){out, {0}, from_row(p->taps, i * line), lines, g->convolved[1], line, i > 0, 1});
            }
        int32_t *winners = (int32_t *)space->winners.at + n * space->winners.stride;
        pool_pixels(*g, p->convolved, space->biases.at, filters, outputs.at + n * outputs.stride, winners);
    }
}

/* `n` vectors of one filter from `tap` on, against the pixels that lie `offset` numbers into each live patch. */
TILE void spread_tile(const Pooled *p, int64_t f, int64_t tap, int64_t offset, int64_t live, int n) {
    Vector filter[6], sums[6], *gradient = vector_at(p->filter_gradient, f, tap);
    for (int v = 0; v < n; v++) filter[v] = vector_at(p->filters, f, tap)[v], sums[v] = gradient[v];
    const Matrix pixels = p->pixels, pixel_deltas = p->pixel_deltas;
    const float *deltas = p->live_deltas.at;
    const int32_t *at = (int32_t *)p->live_at.at;
    for (int64_t k = 0; k < live; k++) {
        const float delta = deltas[k];
        const Vector *seen = vector_at(pixels, at[k], offset);
        Vector *below = vector_at(pixel_deltas, at[k], offset);
        for (int v = 0; v < n; v++) sums[v] += delta * seen[v], below[v] += delta * filter[v];
    }
    for (int v = 0; v < n; v++) gradient[v] = sums[v];
}

TUNED static void convolve_pooled_back(const Layer *layer, const Workspace *space, const Pooled *p, const Held *weight,
                                       const Held *bias, Matrix inputs, Matrix deltas, Matrix below, int64_t batch) {
    const Geometry *g = &layer->geometry;
    const int64_t filters = weight->is.rows, line = g->filter[1] * g->channels, area = g->pooled[0] * g->pooled[1];
    const int64_t image_line = padded_side(g, 1) * g->channels;
    memset(space->bias_gradient.at, 0, filters * sizeof(float));
    memset(p->filter_gradient.at, 0, filters * p->filter_gradient.stride * sizeof(float));
    for (int64_t n = 0; n < batch; n++) {
        swap_channels(*g, p->pixels.at, inputs.at + n * inputs.stride, 1);
        memset(p->pixel_deltas.at, 0, padded_side(g, 0) * image_line * sizeof(float));
        for (int64_t f = 0; f < filters; f++) {
            const float *pooled = deltas.at + n * deltas.stride + f * area;
            const int32_t *winners = (int32_t *)space->winners.at + n * space->winners.stride + f * area;
            int64_t live = 0;
            float total = 0;
            for (int64_t i = 0; i < area; live += pooled[i++] != 0) {
                total += p->live_deltas.at[live] = pooled[i];
                ((int32_t *)p->live_at.at)[live] = winners[i];
            }
            space->bias_gradient.at[f] += total;
            for (int64_t i = 0; i < g->filter[0]; i++) {
                int64_t j = 0;
                for (; line - j >= 6 * LANES; j += 6 * LANES) spread_tile(p, f, i * line + j, i * image_line + j, live, 6);
                for (; line - j >= 3 * LANES; j += 3 * LANES) spread_tile(p, f, i * line + j, i * image_line + j, live, 3);
                for (; j < line; j += LANES) spread_tile(p, f, i * line + j, i * image_line + j, live, 1);
            }
        }
        if (below.at) swap_channels(*g, p->pixel_deltas.at, below.at + n * below.stride, 0);
    }
    for (int64_t k = 0; k < weight->is.columns; k++)
        for (int64_t f = 0, tap = tap_of(g, k); f < filters; f++)
            from_row(space->filter_gradient, f).at[k] = from_row(p->filter_gradient, f).at[tap];
    learn_filters(space, weight, bias);
}

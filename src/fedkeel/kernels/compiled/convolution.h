/* A convolution with its max pooling, one image at a time, as products with a matrix of the image's patches.
 *
 * The backward pass cuts the patches again, which is cheaper than letting a batch of them leave the cache. */

#pragma once

#include "parameters.h"

typedef struct {
    Matrix padded, padded_deltas; /* the image with its border */
    Matrix patches, patch_deltas; /* a row for each number of a filter, a column for each position */
    Matrix convolved, convolved_deltas;
    Matrix winners; /* integers: the position that each pooled number came from */
    Matrix filters, biases, filter_gradient, bias_gradient, identity;
} Workspace;

static int64_t padded_side(const Geometry *g, int axis) { return g->image[axis] + 2 * g->padding[axis]; }

static int is_unpooled(const Geometry *g) {
    return g->window[0] * g->window[1] * g->window_stride[0] * g->window_stride[1] == 1;
}

static Workspace workspace(Arena *arena, const Layer *layer, int64_t batch) {
    const Geometry *g = &layer->geometry;
    const int64_t filters = layer->weight.rows, length = layer->weight.columns;
    const int64_t positions = g->convolved[0] * g->convolved[1];
    Workspace space;
    /* `cut` reads and writes whole vectors, and so a little past the end of these two. */
    space.padded = allocate(arena, 1, g->channels * padded_side(g, 0) * padded_side(g, 1) + LANES);
    space.patches = allocate(arena, length + 1, positions);
    space.padded_deltas = allocate(arena, 1, space.padded.stride);
    space.patch_deltas = allocate(arena, length, positions);
    space.convolved = allocate(arena, filters, positions);
    space.convolved_deltas = allocate(arena, filters, positions);
    space.winners = allocate(arena, is_unpooled(g) ? 0 : batch, layer->outputs);
    space.filters = allocate(arena, filters, length);
    space.filter_gradient = allocate(arena, filters, length);
    space.biases = allocate(arena, 1, filters);
    space.bias_gradient = allocate(arena, 1, filters);
    space.identity = allocate(arena, filters, filters);
    for (int64_t f = 0; arena->memory && f < filters; f++) space.identity.at[f * space.identity.stride + f] = 1;
    return space;
}

TUNED static void copy_inside_border(const Geometry *g, float *padded, float *image, int into_padded) {
    const int64_t height = padded_side(g, 0), width = padded_side(g, 1), bytes = g->image[1] * sizeof(float);
    for (int64_t c = 0; c < g->channels; c++)
        for (int64_t y = 0; y < g->image[0]; y++, image += g->image[1]) {
            float *inside = padded + (c * height + y + g->padding[0]) * width + g->padding[1];
            memcpy(into_padded ? inside : image, into_padded ? image : inside, bytes);
        }
}

/* Pair each line of a patch row with the pixels that it comes from, and either copy them or add to them.
 * The first `vectors` of a line go whole, and any rest one number at a time. */
TILE void walk_patches(const Geometry geometry, float *padded, Matrix patches, int adding, int64_t vectors, int rest) {
    const Geometry *g = &geometry;
    const int64_t height = padded_side(g, 0), width = padded_side(g, 1), across = g->convolved[1];
    for (int64_t c = 0, row = 0; c < g->channels; c++)
        for (int64_t i = 0; i < g->filter[0]; i++)
            for (int64_t j = 0; j < g->filter[1]; j++, row++) {
                float *pixels = padded + (c * height + i * g->dilation[0]) * width + j * g->dilation[1];
                float *line = patches.at + row * patches.stride;
                UNROLLED for (int64_t y = 0; y < g->convolved[0]; y++, line += across, pixels += g->stride[0] * width) {
                    for (int64_t v = 0; v < vectors; v++) {
                        if (adding) ((Vector *)pixels)[v] += ((Vector *)line)[v];
                        else ((Vector *)line)[v] = ((Vector *)pixels)[v];
                    }
                    for (int64_t x = vectors * LANES; rest && x < across; x++) {
                        if (adding) pixels[x * g->stride[1]] += line[x];
                        else line[x] = pixels[x * g->stride[1]];
                    }
                }
            }
}

TUNED static void cut(const Geometry *g, const Workspace *space, float *image) {
    float *padded = space->padded.at;
    copy_inside_border(g, padded, image, 1);
    /* What a vector writes past its line, the next line overwrites. Lines are so short that a loop over an
     * unknown number of vectors would cost more than the copying. */
    const int64_t vectors = g->stride[1] == 1 ? (g->convolved[1] + LANES - 1) / LANES : 0;
    if (vectors == 1) walk_patches(*g, padded, space->patches, 0, 1, 0);
    else if (vectors == 2) walk_patches(*g, padded, space->patches, 0, 2, 0);
    else if (vectors == 3) walk_patches(*g, padded, space->patches, 0, 3, 0);
    else if (vectors == 4) walk_patches(*g, padded, space->patches, 0, 4, 0);
    else walk_patches(*g, padded, space->patches, 0, vectors, 1);
}

TUNED static void uncut(const Geometry *g, const Workspace *space, float *image_deltas) {
    memset(space->padded_deltas.at, 0, space->padded_deltas.stride * sizeof(float));
    const int64_t vectors = g->stride[1] == 1 ? g->convolved[1] / LANES : 0;
    if (vectors == 1 && g->convolved[1] == LANES) walk_patches(*g, space->padded_deltas.at, space->patch_deltas, 1, 1, 0);
    else walk_patches(*g, space->padded_deltas.at, space->patch_deltas, 1, vectors, 1);
    copy_inside_border(g, space->padded_deltas.at, image_deltas, 0);
}

/* Of equal numbers the first wins, as in PyTorch. */
TILE void pool(const Geometry *g, const float *restrict plane, float bias, float *restrict out,
               int32_t *restrict winners, int tall, int wide, int step) {
    const int width = g->convolved[1], across = g->pooled[1], down = g->pooled[0], leap = g->window_stride[0] * width;
    for (int y = 0; y < down; y++, out += across, winners += across) {
        const float *line = plane + y * leap;
        for (int64_t x = 0; x < across; x++) {
            float best = line[x * step];
            int32_t winner = 0;
            for (int i = 0; i < tall; i++)
                for (int j = 0; j < wide; j++) {
                    const float value = line[x * step + i * width + j];
                    winner += (i * width + j - winner) & -(value > best);
                    best = value > best ? value : best;
                }
            out[x] = best + bias;
            winners[x] = y * leap + (int32_t)x * step + winner;
        }
    }
}

/* The filters as they now are. Within a subspace, multiplying by the identity gives them. */
static Matrix filters_of(const Workspace *space, const Held *weight) { return weight->is.basis ? space->filters : weight->value; }

TUNED static Matrix form_filters(const Workspace *space, const Held *weight, const Held *bias) {
    if (weight->is.basis) multiply(weight, by_rows(space->identity), space->filters, weight->is.rows);
    if (bias->is.rows) multiply(bias, ONES, space->biases, 1);
    return filters_of(space, weight);
}

/* With the filters `now`, and the biases in `space`. */
TILE void apply_filters(const Layer *layer, const Workspace *space, Factors now, Matrix inputs, Matrix outputs,
                        int64_t batch) {
    const Geometry *g = &layer->geometry;
    const int64_t filters = layer->weight.rows, area = g->pooled[0] * g->pooled[1];
    const int is_usual = g->window[0] == 2 && g->window[1] == 2 && g->window_stride[1] == 2;
    for (int64_t n = 0; n < batch; n++) {
        cut(g, space, inputs.at + n * inputs.stride);
        blend((Blend){space->convolved, {0}, space->patches, now, filters, layer->weight.columns, 0, 1});
        for (int64_t f = 0; f < filters; f++) {
            const float *plane = space->convolved.at + f * space->convolved.stride, offset = space->biases.at[f];
            float *out = outputs.at + n * outputs.stride + f * area;
            int32_t *winners = (int32_t *)space->winners.at + n * space->winners.stride + f * area;
            if (is_usual) pool(g, plane, offset, out, winners, 2, 2, 2);
            else if (is_unpooled(g)) for (int64_t i = 0; i < area; i++) out[i] = plane[i] + offset;
            else pool(g, plane, offset, out, winners, g->window[0], g->window[1], g->window_stride[1]);
        }
    }
}

TUNED static void convolve(const Layer *layer, const Workspace *space, const Held *weight, const Held *bias,
                           Matrix inputs, Matrix outputs, int64_t batch) {
    apply_filters(layer, space, by_rows(form_filters(space, weight, bias)), inputs, outputs, batch);
}

TUNED static void learn_filters(const Workspace *space, const Held *weight, const Held *bias) {
    learn_formed(weight, space->filter_gradient);
    learn_formed(bias, space->bias_gradient);
}

/* Leaves the gradients in `space`, added to those that were there if `keep`. Frozen filters have no room for theirs. */
TILE void filter_gradients(const Layer *layer, const Workspace *space, Matrix now, Matrix inputs, Matrix deltas,
                           Matrix below, int64_t batch, int keep) {
    const Geometry *g = &layer->geometry;
    const int64_t filters = layer->weight.rows, length = layer->weight.columns, area = g->pooled[0] * g->pooled[1];
    const Matrix spread = space->convolved_deltas;
    if (!keep) memset(space->bias_gradient.at, 0, filters * sizeof(float));
    for (int64_t n = 0; n < batch; n++) {
        memset(spread.at, 0, filters * spread.stride * sizeof(float));
        for (int64_t f = 0; f < filters; f++) {
            const float *pooled = deltas.at + n * deltas.stride + f * area;
            if (is_unpooled(g)) {
                memcpy(from_row(spread, f).at, pooled, area * sizeof(float));
                space->bias_gradient.at[f] += sum_of(pooled, area);
                continue;
            }
            const int32_t *winners = (int32_t *)space->winners.at + n * space->winners.stride + f * area;
            float total = 0;
            for (int64_t i = 0; i < area; i++) {
                spread.at[f * spread.stride + winners[i]] += pooled[i];
                total += pooled[i];
            }
            space->bias_gradient.at[f] += total;
        }
        if (space->filter_gradient.at) {
            cut(g, space, inputs.at + n * inputs.stride);
            dots(space->filter_gradient, spread, space->patches, filters, length, keep || n > 0);
        }
        if (!below.at) continue;
        blend((Blend){space->patch_deltas, {0}, spread, by_columns(now), length, filters, 0, 1});
        uncut(g, space, below.at + n * below.stride);
    }
}

TUNED static void convolve_back(const Layer *layer, const Workspace *space, const Held *weight, const Held *bias,
                                Matrix inputs, Matrix deltas, Matrix below, int64_t batch) {
    filter_gradients(layer, space, filters_of(space, weight), inputs, deltas, below, batch, 0);
    learn_filters(space, weight, bias);
}

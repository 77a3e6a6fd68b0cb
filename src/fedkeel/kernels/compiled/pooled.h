/* A convolution with pooling, which cuts no patches.
 *
 * Forwards, a vector holds the results of several filters at one position. Pooling, ReLU and dropout leave most deltas
 * zero, and the backward pass visits only the rest. It puts each pixel's channels side by side, so that a line of a
 * patch is a stretch of the image. */

#pragma once

#include "convolution.h"

#define PANEL (2 * LANES) /* the filters that go over an image together */
#define MOST_POSITIONS 10 /* in a tile, each of which takes an integer register */
#define MOST_PIECES 6

/* A piece is one vector of a line of a filter. The last of a line may run past it, and that part is never used. */
typedef struct {
    Matrix taps;                    /* panel by panel, a row for each number of a filter */
    Matrix convolved;               /* a row for each position */
    int32_t *tap_at, *patch_at;     /* in the padded image: a filter's numbers, and each position's first pixel */
    int32_t *winners;               /* for each image, pooled position and filter, the winning patch in `pixels` */
    Matrix pixels, pixel_deltas;    /* the padded image, as one row */
    int64_t pixel_width, pieces;
    Matrix filters, filter_gradient; /* a row of pieces for each filter */
    int32_t *piece_at, *place;       /* a piece's offset in `pixels`, and where a filter's numbers lie in its pieces */
    Term *live;                      /* one filter's nonzero deltas */
} Pooled;

static int is_pooled(const Geometry *g) {
    return g->channels && g->dilation[0] * g->dilation[1] == 1 && g->window_stride[0] * g->window_stride[1] >= 4;
}

static Pooled pooled_space(Arena *arena, const Layer *layer, int64_t batch, int is_first) {
    const Geometry *g = &layer->geometry;
    const int64_t filters = layer->weight.rows, length = layer->weight.columns, area = g->pooled[0] * g->pooled[1];
    const int64_t height = padded_side(g, 0), width = padded_side(g, 1), positions = g->convolved[0] * g->convolved[1];
    /* Deltas are added to pixels in whole vectors, since a load waits long for a store that it only overlaps. */
    Pooled p = {.pixel_width = is_first ? g->channels : whole_vectors(g->channels)};
    const int64_t line = whole_vectors(g->filter[1] * p.pixel_width);
    p.pieces = g->filter[0] * line / LANES;
    p.taps = allocate(arena, (filters + PANEL - 1) / PANEL * length, least(filters, PANEL));
    p.convolved = allocate(arena, positions + MOST_POSITIONS, filters);
    p.tap_at = allocate_integers(arena, length);
    p.patch_at = allocate_integers(arena, positions + MOST_POSITIONS);
    p.winners = allocate_integers(arena, batch * area * p.convolved.stride);
    p.pixels = allocate(arena, 1, height * width * p.pixel_width + LANES);
    p.pixel_deltas = allocate(arena, 1, p.pixels.stride);
    p.filters = allocate(arena, filters, p.pieces * LANES);
    p.filter_gradient = allocate(arena, filters, p.pieces * LANES);
    p.piece_at = allocate_integers(arena, p.pieces);
    p.place = allocate_integers(arena, length);
    p.live = (Term *)allocate_integers(arena, 2 * area);
    if (!arena->memory) return p;
    for (int64_t c = 0, k = 0; c < g->channels; c++)
        for (int64_t i = 0; i < g->filter[0]; i++)
            for (int64_t j = 0; j < g->filter[1]; j++, k++)
                p.tap_at[k] = (c * height + i) * width + j, p.place[k] = i * line + j * p.pixel_width + c;
    for (int64_t k = 0; k < positions; k++)
        p.patch_at[k] = k / g->convolved[1] * g->stride[0] * width + k % g->convolved[1] * g->stride[1];
    for (int64_t k = 0; k < p.pieces; k++) p.piece_at[k] = k * LANES / line * width * p.pixel_width + k * LANES % line;
    return p;
}

/* `m` positions from `position` on, against `n` vectors of the panel that starts at `filter`. */
TILE void convolve_tile(const Pooled *p, const float *image, int64_t length, int64_t filter, int64_t position, int m, int n) {
    const Matrix taps = from_row(p->taps, filter / PANEL * length);
    const float *patches[MOST_POSITIONS];
    Vector sums[MOST_POSITIONS][2] = {0};
    ALL for (int r = 0; r < m; r++) {
        patches[r] = image + p->patch_at[position + r];
        KEEP_IN_REGISTER(patches[r]);
    }
    const float *tap = taps.at;
    for (const int32_t *at = p->tap_at, *end = at + length; at < end; at++, tap += taps.stride) {
        const int64_t offset = *at;
        ALL for (int r = 0; r < m; r++) ALL for (int c = 0; c < n; c++) sums[r][c] += patches[r][offset] * ((const Vector *)tap)[c];
    }
    const Matrix out = p->convolved;
    ALL for (int r = 0; r < m; r++) ALL for (int c = 0; c < n; c++) vector_at(out, position + r, filter)[c] = sums[r][c];
}

/* The last tile may run past the positions, for which `patch_at` and `convolved` have room. */
TUNED NOT_INLINED static void convolve_image(const Pooled *p, const float *image, int64_t length, int64_t positions) {
    for (int64_t filter = 0; filter < p->convolved.stride; filter += PANEL) {
        int64_t at = 0;
        if (p->convolved.stride - filter < PANEL)
            for (; at < positions; at += MOST_POSITIONS) convolve_tile(p, image, length, filter, at, MOST_POSITIONS, 1);
        for (; positions - at > 4; at += 6) convolve_tile(p, image, length, filter, at, 6, 2);
        if (at < positions) convolve_tile(p, image, length, filter, at, 4, 2);
    }
}

/* As in PyTorch, of equal numbers the first wins, and NaN beats all. */
TILE void pool_positions(const Geometry geometry, const Pooled pooled, const float *biases, int64_t filters,
                         float *restrict out, int32_t *restrict winners, int tall, int wide) {
    const Geometry *g = &geometry;
    const Matrix convolved = pooled.convolved;
    const int64_t area = g->pooled[0] * g->pooled[1];
    for (int64_t first = 0; first < filters; first += LANES) {
        const int64_t count = least(LANES, filters - first);
        const Vector bias = *(const Vector *)(biases + first);
        for (int64_t y = 0, p = 0; y < g->pooled[0]; y++)
            for (int64_t x = 0; x < g->pooled[1]; x++, p++) {
                const int64_t corner = y * g->window_stride[0] * g->convolved[1] + x * g->window_stride[1];
                Vector best = *vector_at(convolved, corner, first);
                Integers winner = (Integers){0} + pooled.patch_at[corner];
                for (int i = 0; i < tall; i++)
                    for (int j = !i; j < wide; j++) {
                        const int64_t position = corner + i * g->convolved[1] + j;
                        const Vector value = *vector_at(convolved, position, first);
                        const Integers wins = (value > best) | (value != value);
                        winner = (wins & pooled.patch_at[position]) | (~wins & winner);
                        best = where(wins, value, best);
                    }
                *(Vector *)(winners + p * convolved.stride + first) = (Vector)(winner * (int32_t)pooled.pixel_width);
                *vector_at(convolved, p, first) = best + bias;
            }
        /* No later window reaches back to the rows that now hold the pooled numbers. */
        for (int64_t f = first; f < first + count; f++)
            UNROLLED for (int64_t p = 0; p < area; p++) out[f * area + p] = from_row(convolved, p).at[f];
    }
}

TUNED static void convolve_pooled(const Layer *layer, const Workspace *space, const Pooled *p, const Held *weight,
                                  const Held *bias, Matrix inputs, Matrix outputs, int64_t batch) {
    const Geometry *g = &layer->geometry;
    const int64_t filters = weight->is.rows, length = weight->is.columns, area = g->pooled[0] * g->pooled[1];
    const Matrix now = form_filters(space, weight, bias);
    for (int64_t f = 0; f < filters; f++) {
        float *restrict taps = from_row(p->taps, f / PANEL * length).at + f % PANEL, *restrict pieces = from_row(p->filters, f).at;
        for (int64_t k = 0; k < length; k++) taps[k * p->taps.stride] = pieces[p->place[k]] = from_row(now, f).at[k];
    }
    for (int64_t n = 0; n < batch; n++) {
        float *image = from_row(inputs, n).at, *out = from_row(outputs, n).at;
        if (g->padding[0] || g->padding[1]) copy_inside_border(g, space->padded.at, image, 1), image = space->padded.at;
        convolve_image(p, image, length, g->convolved[0] * g->convolved[1]);
        int32_t *winners = p->winners + n * area * p->convolved.stride;
        if (g->window[0] == 2 && g->window[1] == 2) pool_positions(*g, *p, space->biases.at, filters, out, winners, 2, 2);
        else pool_positions(*g, *p, space->biases.at, filters, out, winners, g->window[0], g->window[1]);
    }
}

TILE void swap_lines(const Geometry *g, int64_t pixel_width, float *restrict pixels, float *restrict image, int into_pixels) {
    /* Without a border at the sides, the whole image is one line. */
    const int64_t area = g->image[0] * g->image[1], line = g->padding[1] ? g->image[1] : area;
    pixels += (g->padding[0] * padded_side(g, 1) + g->padding[1]) * pixel_width;
    for (int64_t done = 0; done < area; done += line, pixels += padded_side(g, 1) * pixel_width)
        for (int64_t c = 0; c < g->channels; c++)
            UNROLLED for (int64_t x = 0; x < line; x++) {
                if (into_pixels) pixels[x * pixel_width + c] = image[c * area + done + x];
                else image[c * area + done + x] = pixels[x * pixel_width + c];
            }
}

TUNED static void to_pixels(const Geometry *g, const Pooled *p, float *image) {
    if (p->pixel_width == 1) copy_inside_border(g, p->pixels.at, image, 1);
    else swap_lines(g, p->pixel_width, p->pixels.at, image, 1);
}

/* `n` pieces of filter `f` from `piece` on, against each live patch. */
TILE void spread_tile(const Pooled *p, int64_t f, int64_t piece, const Term *end, int n, int goes_below) {
    Vector filter[MOST_PIECES], sums[MOST_PIECES], *gradient = vector_at(p->filter_gradient, f, piece * LANES);
    const float *seen[MOST_PIECES];
    const int64_t apart = p->pixel_deltas.at - p->pixels.at;
    ALL for (int v = 0; v < n; v++) {
        filter[v] = vector_at(p->filters, f, piece * LANES)[v], sums[v] = gradient[v];
        seen[v] = p->pixels.at + p->piece_at[piece + v];
        KEEP_IN_REGISTER(seen[v]);
    }
    for (const Term *term = p->live; term < end; term++) {
        const float delta = term->factor;
        const int64_t at = term->offset;
        ALL for (int v = 0; v < n; v++) {
            sums[v] += delta * *(const Vector *)(seen[v] + at);
            if (goes_below) *(Vector *)(seen[v] + (at + apart)) += delta * filter[v];
        }
    }
    ALL for (int v = 0; v < n; v++) gradient[v] = sums[v];
}

TUNED NOT_INLINED static void spread(const Pooled *p, int64_t f, const Term *end, int goes_below) {
    for (int piece = 0, tiles = (p->pieces + MOST_PIECES - 1) / MOST_PIECES, n; tiles; tiles--, piece += n) {
        n = ((int)p->pieces - piece) / tiles;
#define TILE_OF(width) \
    if (n == width) goes_below ? spread_tile(p, f, piece, end, width, 1) : spread_tile(p, f, piece, end, width, 0)
        TILE_OF(1); TILE_OF(2); TILE_OF(3); TILE_OF(4); TILE_OF(5); TILE_OF(6);
#undef TILE_OF
    }
}

TUNED static void convolve_pooled_back(const Layer *layer, const Workspace *space, const Pooled *p, const Held *weight,
                                       const Held *bias, Matrix inputs, Matrix deltas, Matrix below, int64_t batch) {
    const Geometry *g = &layer->geometry;
    const int64_t filters = weight->is.rows, area = g->pooled[0] * g->pooled[1], stride = p->convolved.stride;
    memset(space->bias_gradient.at, 0, filters * sizeof(float));
    memset(p->filter_gradient.at, 0, filters * p->filter_gradient.stride * sizeof(float));
    for (int64_t n = 0; n < batch; n++) {
        to_pixels(g, p, from_row(inputs, n).at);
        if (below.at) memset(p->pixel_deltas.at, 0, p->pixel_deltas.stride * sizeof(float));
        for (int64_t f = 0; f < filters; f++) {
            const float *pooled = from_row(deltas, n).at + f * area;
            const int32_t *winners = p->winners + n * area * stride + f;
            Term *end = p->live;
            UNROLLED for (int64_t i = 0; i < area; i++) end = listed(end, pooled + i, winners[i * stride]);
            if (end == p->live) continue;
            space->bias_gradient.at[f] += sum_of(pooled, area);
            spread(p, f, end, below.at != NULL);
        }
        if (below.at) swap_lines(g, p->pixel_width, p->pixel_deltas.at, from_row(below, n).at, 0);
    }
    for (int64_t f = 0; f < filters; f++)
        for (int64_t k = 0; k < weight->is.columns; k++)
            from_row(space->filter_gradient, f).at[k] = from_row(p->filter_gradient, f).at[p->place[k]];
    learn_filters(space, weight, bias);
}

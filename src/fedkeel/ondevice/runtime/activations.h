/* The layers that take each number by itself: activations, and a scale and shift for each channel. */

#pragma once

#include "plan.h"

static float logistic(float x) { return 1 / (1 + expf(-x)); }
static float normal_below(float x) { return 0.5f * (1 + erff(x * 0.70710678f)); }
static float normal_density(float x) { return 0.39894228f * expf(-0.5f * x * x); }
static float clamped(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

/* In whole vectors, to which rows are padded, since a compiler would branch on each sign. */
static void leak(const float *inputs, const float *numbers, float slope, float *results, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        const Vector given = *(const Vector *)(numbers + i);
        *(Vector *)(results + i) = where(*(const Vector *)(inputs + i) > 0, given, given * slope);
    }
}

#define EACH_NUMBER(statement) \
    for (int64_t i = 0; i < count; i++) { \
        const float x = inputs[i]; \
        statement; \
    } \
    break

static void activate(const PlannedLayer *layer, const float *restrict inputs, float *restrict y, int64_t count) {
    const float a = layer->numbers[0], b = layer->numbers[1];
    switch (layer->kind) {
    case LEAKY_RELU: leak(inputs, inputs, a, y, count); break;
    case TANH: EACH_NUMBER(y[i] = tanhf(x));
    case SIGMOID: EACH_NUMBER(y[i] = logistic(x));
    case CLAMP: EACH_NUMBER(y[i] = clamped(x, a, b));
    case ELU: EACH_NUMBER(y[i] = x > 0 ? x : a * expm1f(x));
    case GELU: EACH_NUMBER(y[i] = x * normal_below(x));
    case SILU: EACH_NUMBER(y[i] = x * logistic(x));
    case HARDSWISH: EACH_NUMBER(y[i] = x * clamped(x + 3, 0, 6) / 6);
    }
}

/* At a corner the slope is PyTorch's. */
static void activate_back(const PlannedLayer *layer, const float *restrict inputs, const float *restrict y,
                          const float *restrict deltas, float *restrict below, int64_t count) {
    const float a = layer->numbers[0], b = layer->numbers[1];
    switch (layer->kind) {
    case LEAKY_RELU: leak(inputs, deltas, a, below, count); break;
    case TANH: EACH_NUMBER((void)x; below[i] = deltas[i] * (1 - y[i] * y[i]));
    case SIGMOID: EACH_NUMBER((void)x; below[i] = deltas[i] * y[i] * (1 - y[i]));
    case CLAMP: EACH_NUMBER(below[i] = x > a && x < b ? deltas[i] : 0);
    case ELU: EACH_NUMBER(below[i] = deltas[i] * (x > 0 ? 1 : a * expf(x)));
    case GELU: EACH_NUMBER(below[i] = deltas[i] * (normal_below(x) + x * normal_density(x)));
    case SILU: EACH_NUMBER(below[i] = deltas[i] * (y[i] + logistic(x) * (1 - y[i])));
    case HARDSWISH: EACH_NUMBER(below[i] = deltas[i] * (x <= -3 ? 0 : x < 3 ? x / 3 + 0.5f : 1));
    }
}

#undef EACH_NUMBER

/* `scales` and `shifts` may be NULL. */
static void scale(const PlannedLayer *layer, const float *scales, const float *shifts, const float *inputs, float *outputs) {
    const int64_t area = layer->in[1] * layer->in[2];
    for (int64_t c = 0; c < layer->in[0]; c++) {
        const float factor = scales ? scales[c] : 1, shift = shifts ? shifts[c] : 0;
        for (int64_t i = c * area; i < (c + 1) * area; i++) outputs[i] = inputs[i] * factor + shift;
    }
}

/* Adds to those of the gradients that are not NULL. */
static void scale_gradients(const PlannedLayer *layer, const float *inputs, const float *deltas, float *of_scales, float *of_shifts) {
    const int64_t area = layer->in[1] * layer->in[2];
    for (int64_t c = 0; c < layer->in[0]; c++, inputs += area, deltas += area) {
        double products = 0;
        for (int64_t i = 0; of_scales && i < area; i++) products += deltas[i] * inputs[i];
        if (of_scales) of_scales[c] += products;
        if (of_shifts) of_shifts[c] += sum_of(deltas, area);
    }
}

/* Reading a plan. Whatever `read_plan` passes, the layers can run without checking a bound. */

#pragma once

#include <math.h>

#include "bytes.h"
#include "job.h"

#define MOST_LAYERS 256
#define MOST_NUMBERS (1 << 26) /* in any one tensor, and in the parameters that train */

enum {
    LINEAR, CONVOLUTION, SCALE, MAX_POOL, AVERAGE_POOL, ADAPTIVE_POOL, DROPOUT,
    LEAKY_RELU, TANH, SIGMOID, CLAMP, ELU, GELU, SILU, HARDSWISH, KINDS
};
enum { ABSENT, TRAINED, FROZEN };

typedef struct {
    uint32_t source;
    uint32_t at; /* in the request's model, or in the plan's frozen numbers */
} Slot;

/* Shapes are channels, height and width, and pairs are height and width. */
typedef struct {
    uint32_t kind, in[3], out[3], window[2], stride[2], padding[2], dilation[2], groups;
    float numbers[2];
    Slot slots[2]; /* the weight and the bias */
} PlannedLayer;

typedef struct {
    Envelope envelope;
    uint64_t id;
    uint32_t loss, depth, trained, frozen;
    uint32_t byte_channels;    /* 0 if the inputs cannot be bytes */
    uint8_t preprocessing[12]; /* a hash, which is here so that the id covers it */
} PlanHead;

_Static_assert(sizeof(PlannedLayer) == 88 && sizeof(PlanHead) == 56, "These are the format's own sizes.");

typedef struct {
    PlanHead head;
    const uint8_t *layers, *frozen, *byte_scales;
    int64_t inputs, outputs;
} Plan;

typedef struct {
    int64_t rows, columns;
} Extent;

/* It stops growing just past the limit, so that products of any numbers from a file cannot overflow. */
static int64_t times(int64_t a, int64_t b) { return least(least(a, MOST_NUMBERS + 1) * least(b, MOST_NUMBERS + 1), MOST_NUMBERS + 1); }
static int64_t volume(const uint32_t *shape) { return times(shape[0], times(shape[1], shape[2])); }
static int64_t bordered(const PlannedLayer *l, int axis) { return l->in[axis + 1] + 2 * (int64_t)l->padding[axis]; }
static int has_window(const PlannedLayer *l) { return l->kind == CONVOLUTION || l->kind == MAX_POOL || l->kind == AVERAGE_POOL; }

static PlannedLayer layer_of(const Plan *plan, int64_t index) {
    PlannedLayer layer;
    memcpy(&layer, plan->layers + index * sizeof layer, sizeof layer);
    return layer;
}

static Extent extent_of(const PlannedLayer *l, int slot) {
    if (l->slots[slot].source == ABSENT) return (Extent){0, 0};
    if (slot == 1 || l->kind == SCALE) return (Extent){1, l->out[0]};
    if (l->kind == LINEAR) return (Extent){l->out[0], volume(l->in)};
    return (Extent){l->out[0], times(l->in[0] / l->groups, times(l->window[0], l->window[1]))};
}

static int64_t numbers_in(const PlannedLayer *l, int slot) { return times(extent_of(l, slot).rows, extent_of(l, slot).columns); }

static int window_fits(const PlannedLayer *l, int axis) {
    const int64_t window = l->window[axis], stride = l->stride[axis], dilation = l->dilation[axis];
    if (!window || !stride || !dilation) return 0;
    if (l->kind != CONVOLUTION && (dilation != 1 || l->padding[axis] > window / 2)) return 0;
    const int64_t reach = times(dilation, window - 1) + 1;
    return reach <= bordered(l, axis) && l->out[axis + 1] == (bordered(l, axis) - reach) / stride + 1;
}

static int shapes_fit(const PlannedLayer *l) {
    if (has_window(l) && !(window_fits(l, 0) && window_fits(l, 1))) return 0;
    switch (l->kind) {
    case LINEAR: return l->out[1] == 1 && l->out[2] == 1;
    case CONVOLUTION: return l->groups && l->in[0] % l->groups == 0 && l->out[0] % l->groups == 0;
    case MAX_POOL: case AVERAGE_POOL: case ADAPTIVE_POOL: return l->in[0] == l->out[0];
    default: return !memcmp(l->in, l->out, sizeof l->in);
    }
}

static fedkeel_status check_layer(const Plan *plan, const PlannedLayer *l) {
    REQUIRE(l->kind < KINDS && volume(l->in) && volume(l->out) && shapes_fit(l), FEDKEEL_BAD_PLAN);
    REQUIRE(isfinite(l->numbers[0]) && isfinite(l->numbers[1]), FEDKEEL_BAD_PLAN);
    REQUIRE(l->kind != DROPOUT || (l->numbers[0] > 0 && l->numbers[0] < 1), FEDKEEL_BAD_PLAN);
    REQUIRE(volume(l->in) <= MOST_NUMBERS && volume(l->out) <= MOST_NUMBERS, FEDKEEL_TOO_LARGE);
    if (has_window(l)) {
        REQUIRE(times(l->in[0], times(bordered(l, 0), bordered(l, 1))) <= MOST_NUMBERS, FEDKEEL_TOO_LARGE);
        for (int axis = 0; axis < 2; axis++)
            REQUIRE(times(l->stride[axis], bordered(l, 1)) <= MOST_NUMBERS && l->dilation[axis] <= MOST_NUMBERS, FEDKEEL_TOO_LARGE);
    }
    REQUIRE(l->kind > CONVOLUTION || l->slots[0].source != ABSENT, FEDKEEL_BAD_PLAN);
    for (int s = 0; s < 2; s++) {
        const Slot slot = l->slots[s];
        if (slot.source == ABSENT) continue;
        REQUIRE(l->kind <= SCALE && slot.source <= FROZEN, FEDKEEL_BAD_PLAN);
        REQUIRE(slot.at + numbers_in(l, s) <= (slot.source == TRAINED ? plan->head.trained : plan->head.frozen), FEDKEEL_BAD_PLAN);
    }
    if (l->kind == CONVOLUTION)
        REQUIRE(times(extent_of(l, 0).columns, times(l->out[1], l->out[2])) <= MOST_NUMBERS, FEDKEEL_TOO_LARGE);
    return FEDKEEL_OK;
}

/* Whether each number of the model belongs to exactly one parameter. */
static int covers_model(const Plan *plan) {
    int64_t total = 0;
    for (int64_t i = 0; i < 2 * plan->head.depth; i++) {
        const PlannedLayer one = layer_of(plan, i / 2);
        if (one.slots[i % 2].source != TRAINED) continue;
        const int64_t begin = one.slots[i % 2].at, size = numbers_in(&one, i % 2);
        total += size;
        for (int64_t j = 0; j < i; j++) {
            const PlannedLayer other = layer_of(plan, j / 2);
            const Slot slot = other.slots[j % 2];
            if (slot.source == TRAINED && slot.at < begin + size && begin < slot.at + numbers_in(&other, j % 2)) return 0;
        }
    }
    return total == plan->head.trained;
}

static fedkeel_status read_plan(const uint8_t *bytes, size_t size, Plan *plan) {
    const PlanHead *head = &plan->head;
    TRY(open_message(bytes, size, "FKDP", &plan->head, sizeof *head, FEDKEEL_BAD_PLAN));
    const uint64_t frozen_at = sizeof *head + (uint64_t)head->depth * sizeof(PlannedLayer);
    const uint64_t scales_at = frozen_at + (uint64_t)head->frozen * sizeof(float);
    REQUIRE(head->depth && head->trained && head->loss <= BINARY_CROSS_ENTROPY, FEDKEEL_BAD_PLAN);
    REQUIRE(size == scales_at + (uint64_t)head->byte_channels * 2 * sizeof(float), FEDKEEL_BAD_PLAN);
    REQUIRE(head->depth <= MOST_LAYERS && head->trained <= MOST_NUMBERS && head->frozen <= MOST_NUMBERS, FEDKEEL_TOO_LARGE);
    plan->layers = bytes + sizeof *head;
    plan->frozen = bytes + frozen_at;
    plan->byte_scales = bytes + scales_at;
    for (int64_t i = 0; i < head->depth; i++) {
        const PlannedLayer layer = layer_of(plan, i);
        TRY(check_layer(plan, &layer));
        if (i == 0) plan->inputs = volume(layer.in);
        else REQUIRE(volume(layer.in) == plan->outputs, FEDKEEL_BAD_PLAN);
        plan->outputs = volume(layer.out);
    }
    REQUIRE(!head->byte_channels || plan->inputs % head->byte_channels == 0, FEDKEEL_BAD_PLAN);
    for (int64_t i = 0; i < 2 * (int64_t)head->byte_channels; i++) REQUIRE(isfinite(float_at(plan->byte_scales, i)), FEDKEEL_BAD_PLAN);
    return covers_model(plan) ? FEDKEEL_OK : FEDKEEL_BAD_PLAN;
}

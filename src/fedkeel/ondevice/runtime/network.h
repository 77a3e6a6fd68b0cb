/* The network in the caller's block, and the gradient of a few rows.
 *
 * The kernels keep a whole batch's activations, and step each layer as they pass it. Here a batch goes through a few
 * rows at a time and its gradient is added up, so that the memory does not grow with it. */

#pragma once

#include "activations.h"
#include "keys.h"
#include "messages.h"
#include "pooling.h"

#define MOST_ROWS_TOGETHER 16
#define ACTIVATION_FLOATS 32768 /* rows go together while their activations are no more than this */

/* A weight or a bias. One that is absent has no value, and one that is frozen no gradient. */
typedef struct {
    Matrix value, gradient;
    int64_t place; /* in the vectors of all that trains */
} Tensor;

typedef struct {
    PlannedLayer is;
    Tensor tensors[2];
    Matrix inputs, outputs, winners;
    Masks masks, masks_back;
} Stage;

typedef struct {
    Stage *stages;
    int64_t depth, together;
    int64_t lowest; /* the first stage that trains */
    /* Vectors of all that trains, with each row of each tensor padded. `point` is where the gradient is taken, which
     * is `value` unless that is rounded. The last three are NULL where the request has no use for them. */
    int64_t size;
    float *value, *point, *gradient, *offset, *first, *second;
    float *deltas[2];                                  /* those of one layer, and of the one below */
    float *plane, *patches, *convolved, *spare_biases; /* which all layers share */
    uint64_t *window;
    uint8_t *reply, *state;
} Network;

static int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
static float *floats(Arena *arena, int64_t count) { return allocate(arena, 1, count).at; }
static void *room_for(Arena *arena, int64_t bytes) { return floats(arena, (bytes + sizeof(float) - 1) / sizeof(float)); }

/* What is shared, in floats. */
typedef struct {
    int64_t trained, activations, widest, plane, patches, convolved, filters;
} Needs;

static Needs needs_of(const Plan *plan) {
    Needs needs = {.activations = plan->inputs, .widest = plan->inputs};
    for (int64_t i = 0; i < plan->head.depth; i++) {
        const PlannedLayer l = layer_of(plan, i);
        for (int s = 0; s < 2; s++)
            if (l.slots[s].source == TRAINED) needs.trained += extent_of(&l, s).rows * whole_vectors(extent_of(&l, s).columns);
        needs.activations += volume(l.out);
        needs.widest = greatest(needs.widest, volume(l.out));
        if (l.kind == MAX_POOL) needs.plane = greatest(needs.plane, bordered(&l, 0) * bordered(&l, 1));
        if (l.kind != CONVOLUTION) continue;
        /* `cut` reads and writes whole vectors, and so a little past the end of the first two. */
        const int64_t positions = whole_vectors(l.out[1] * l.out[2]);
        needs.plane = greatest(needs.plane, whole_vectors(l.in[0] / l.groups * bordered(&l, 0) * bordered(&l, 1) + LANES));
        needs.patches = greatest(needs.patches, (extent_of(&l, 0).columns + 1) * positions);
        needs.convolved = greatest(needs.convolved, l.out[0] / l.groups * positions);
        needs.filters = greatest(needs.filters, l.out[0]);
    }
    return needs;
}

static void place_tensors(Arena *arena, const Network *net, Stage *stage, int64_t *place) {
    for (int s = 0; s < 2; s++) {
        const Extent extent = extent_of(&stage->is, s);
        const int64_t stride = whole_vectors(extent.columns);
        if (stage->is.slots[s].source == FROZEN) stage->tensors[s].value = allocate(arena, extent.rows, extent.columns);
        if (stage->is.slots[s].source != TRAINED || !arena->memory) continue;
        stage->tensors[s] = (Tensor){{net->point + *place, stride}, {net->gradient + *place, stride}, *place};
        *place += extent.rows * stride;
    }
}

/* With an arena that has no memory yet, it only adds up how much is needed. */
static Network lay_out(Arena *arena, const Plan *plan, const RequestHead *request) {
    const Needs needs = needs_of(plan);
    Network net = {.depth = plan->head.depth, .lowest = plan->head.depth, .size = needs.trained};
    net.together = greatest(1, least(MOST_ROWS_TOGETHER, ACTIVATION_FLOATS / needs.activations));
    net.stages = room_for(arena, net.depth * sizeof(Stage));
    net.window = room_for(arena, WINDOW * sizeof(uint64_t));
    net.state = room_for(arena, sizeof(State));
    net.reply = room_for(arena, sizeof(ReplyHead) + plan->head.trained * sizeof(float));
    net.value = floats(arena, net.size);
    net.point = request->flags & HALF_STEPS ? floats(arena, net.size) : net.value;
    net.gradient = floats(arena, net.size);
    if (request->pull || request->method == LIPPAX_ADAPTIVE) net.offset = floats(arena, net.size);
    if (request->flags & ADAM || request->momentum) net.first = floats(arena, net.size);
    if (request->flags & ADAM) net.second = floats(arena, net.size);
    for (int i = 0; i < 2; i++) net.deltas[i] = allocate(arena, net.together, needs.widest).at;
    net.plane = floats(arena, needs.plane);
    net.patches = floats(arena, needs.patches);
    net.convolved = floats(arena, needs.convolved);
    net.spare_biases = floats(arena, needs.filters);
    Matrix inputs = allocate(arena, net.together, plan->inputs);
    for (int64_t i = 0, place = 0; i < net.depth; i++) {
        Stage stage = {.is = layer_of(plan, i), .inputs = inputs};
        place_tensors(arena, &net, &stage, &place);
        stage.outputs = inputs = allocate(arena, net.together, volume(stage.is.out));
        if (stage.is.kind == MAX_POOL) stage.winners = allocate(arena, net.together, volume(stage.is.out));
        if (place) net.lowest = least(net.lowest, i);
        if (arena->memory) net.stages[i] = stage;
    }
    return net;
}

/* A convolution as the kernels know it, for one of its groups of channels. */
static Layer group_of(const PlannedLayer *l) {
    return (Layer){.weight = {.rows = l->out[0] / l->groups, .columns = extent_of(l, 0).columns},
                   .geometry = {l->in[0] / l->groups, {l->in[1], l->in[2]}, {l->window[0], l->window[1]},
                                {l->stride[0], l->stride[1]}, {l->padding[0], l->padding[1]},
                                {l->dilation[0], l->dilation[1]}, {l->out[1], l->out[2]}, {1, 1}, {1, 1},
                                {l->out[1], l->out[2]}}};
}

/* One image's pixels, patches and results are done with before their deltas are made, so they take the same room. */
static Workspace workspace_of(const Network *net, const Layer *group) {
    const Geometry *g = &group->geometry;
    const int64_t positions = whole_vectors(g->convolved[0] * g->convolved[1]);
    const Matrix plane = {net->plane, whole_vectors(g->channels * padded_side(g, 0) * padded_side(g, 1) + LANES)};
    const Matrix patches = {net->patches, positions}, convolved = {net->convolved, positions};
    const Matrix spare = {net->spare_biases, 0};
    /* Another layer may have left anything in the border, and in the patches' padding. */
    memset(plane.at, 0, plane.stride * sizeof(float));
    for (int64_t r = 0; r < group->weight.columns; r++) *vector_at(patches, r, positions - LANES) = (Vector){0};
    memset(spare.at, 0, group->weight.rows * sizeof(float));
    return (Workspace){.padded = plane, .padded_deltas = plane, .patches = patches, .patch_deltas = patches,
                       .convolved = convolved, .convolved_deltas = convolved, .winners = convolved, .biases = spare,
                       .bias_gradient = spare};
}

static Matrix part_of(float *row, int64_t group, int64_t size) { return (Matrix){row ? row + group * size : NULL, 0}; }

NOT_INLINED static void convolve_row(const Network *net, const Stage *s, float *inputs, float *outputs) {
    const Layer group = group_of(&s->is);
    const int64_t filters = group.weight.rows, taken = volume(s->is.in) / s->is.groups, given = volume(s->is.out) / s->is.groups;
    for (int64_t g = 0; g < s->is.groups; g++) {
        Workspace space = workspace_of(net, &group);
        if (s->tensors[1].value.at) space.biases = part_of(s->tensors[1].value.at, g, filters);
        const Factors now = by_rows(from_row(s->tensors[0].value, g * filters));
        apply_filters(&group, &space, now, part_of(inputs, g, taken), part_of(outputs, g, given), 1);
    }
}

NOT_INLINED static void convolve_row_back(const Network *net, const Stage *s, float *inputs, float *deltas, float *below) {
    const Layer group = group_of(&s->is);
    const int64_t filters = group.weight.rows, taken = volume(s->is.in) / s->is.groups, given = volume(s->is.out) / s->is.groups;
    for (int64_t g = 0; g < s->is.groups; g++) {
        Workspace space = workspace_of(net, &group);
        if (s->tensors[0].gradient.at) space.filter_gradient = from_row(s->tensors[0].gradient, g * filters);
        if (s->tensors[1].gradient.at) space.bias_gradient = part_of(s->tensors[1].gradient.at, g, filters);
        filter_gradients(&group, &space, from_row(s->tensors[0].value, g * filters), part_of(inputs, g, taken),
                         part_of(deltas, g, given), part_of(below, g, taken), 1, 1);
    }
}

/* Each channel has one draw, so plain dropout is planned with a channel for each number. */
static void drop_row(const Stage *s, Masks *masks, const float *from, float *to) {
    const Layer layer = {.outputs = volume(s->is.in), .dropout = s->is.numbers[0], .dropped_together = s->is.in[1] * s->is.in[2]};
    memcpy(to, from, layer.outputs * sizeof(float));
    *masks = drop_rows(&layer, *masks, (Matrix){to, 0}, 1);
}

static void forward(const Network *net, Stage *s, int64_t rows) {
    const PlannedLayer *l = &s->is;
    const float *bias = s->tensors[1].value.at;
    for (int64_t n = 0; n < rows; n++) {
        float *inputs = from_row(s->inputs, n).at, *outputs = from_row(s->outputs, n).at;
        switch (l->kind) {
        case LINEAR: if (bias) memcpy(outputs, bias, l->out[0] * sizeof(float)); break;
        case CONVOLUTION: convolve_row(net, s, inputs, outputs); break;
        case SCALE: scale(l, s->tensors[0].value.at, bias, inputs, outputs); break;
        case MAX_POOL: max_pool(l, net->plane, inputs, outputs, (int32_t *)from_row(s->winners, n).at); break;
        case AVERAGE_POOL: case ADAPTIVE_POOL: average_pool(l, inputs, outputs, 0); break;
        case DROPOUT: drop_row(s, &s->masks, inputs, outputs); break;
        default: activate(l, inputs, outputs, volume(l->in));
        }
    }
    if (l->kind == LINEAR) dots(s->outputs, s->inputs, s->tensors[0].value, rows, l->out[0], bias != NULL);
}

static void linear_back(const Stage *s, Matrix deltas, Matrix below, int64_t rows) {
    const Tensor *weight = s->tensors, *bias = s->tensors + 1;
    const int64_t units = s->is.out[0];
    if (below.at) blend((Blend){.out = below, .a = by_rows(deltas), .b = weight->value, .rows = rows, .depth = units, .scale = 1});
    if (weight->gradient.at)
        blend((Blend){.out = weight->gradient, .a = by_columns(deltas), .b = s->inputs, .rows = units, .depth = rows,
                      .retained = 1, .scale = 1});
    for (int64_t n = 0; bias->gradient.at && n < rows; n++)
        for (int64_t u = 0; u < units; u++) bias->gradient.at[u] += from_row(deltas, n).at[u];
}

/* Adds to the stage's gradients, and fills `below` unless that is absent, as it is only for a stage that trains. */
static void backward(const Network *net, Stage *s, Matrix above, Matrix below, int64_t rows) {
    const PlannedLayer *l = &s->is;
    if (l->kind == LINEAR) {
        linear_back(s, above, below, rows);
        return;
    }
    for (int64_t n = 0; n < rows; n++) {
        float *inputs = from_row(s->inputs, n).at, *deltas = from_row(above, n).at;
        float *lower = below.at ? from_row(below, n).at : NULL;
        switch (l->kind) {
        case CONVOLUTION: convolve_row_back(net, s, inputs, deltas, lower); break;
        case SCALE:
            scale_gradients(l, inputs, deltas, s->tensors[0].gradient.at, s->tensors[1].gradient.at);
            if (lower) scale(l, s->tensors[0].value.at, NULL, deltas, lower);
            break;
        case MAX_POOL: max_pool_back(l, net->plane, deltas, (int32_t *)from_row(s->winners, n).at, lower); break;
        case AVERAGE_POOL: case ADAPTIVE_POOL: average_pool(l, lower, deltas, 1); break;
        case DROPOUT: drop_row(s, &s->masks_back, deltas, lower); break;
        default: activate_back(l, inputs, from_row(s->outputs, n).at, deltas, lower, volume(l->in));
        }
    }
}

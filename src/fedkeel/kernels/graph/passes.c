/* The forward and backward passes over a traced network, for one batch. The loss and the step are Python's. */

#include "norm.h"
#include "recurrence.h"

/* With no memory it only counts. Returns how many floats the nodes need for batches of up to `batch` examples. */
int64_t graph_lay_out(Node *nodes, int64_t count, int64_t batch, float *memory) {
    Room room = {memory, 0};
    for (Node *node = nodes; node < nodes + count; node++) {
        const int64_t size = batch * node->positions * node->stride;
        node->values = take(&room, size);
        node->deltas = take(&room, size);
        if (node->kind == MAX_POOL) node->scratch = take(&room, size);
#define KEPT(Space, made) { const Space space = made; node->scratch = keep(&room, &space, sizeof space); }
        if (node->kind == FILTER) KEPT(Filter, filter_space(&room, &node->window, nodes + node->source, node->channels, batch))
        if (node->kind == NORM) KEPT(Norm, norm_space(&room, node, batch))
        if (node->kind == RECURRENCE) KEPT(Recurrence, recurrence_space(&room, node, batch))
#undef KEPT
    }
    return room.used;
}

/* Of equal numbers the first wins, and NaN always, as in PyTorch. The scratch says where each came from. */
TUNED static void max_pool(Node *node, const Node *source, int64_t batch) {
    const Window w = node->window;
    const int64_t stride = node->stride;
    for (int64_t row = 0; row < batch * node->positions; row++) {
        const int64_t top = row % node->positions / w.result[1] * w.stride[0] - w.padding[0];
        const int64_t left = row % w.result[1] * w.stride[1] - w.padding[1];
        Vector *best = (Vector *)(node->values + row * stride);
        Vector *winners = (Vector *)((float *)node->scratch + row * stride);
        int first = 1;
        for (int64_t y = top < 0 ? 0 : top; y < top + w.size[0] && y < w.image[0]; y++)
            for (int64_t x = left < 0 ? 0 : left; x < left + w.size[1] && x < w.image[1]; x++, first = 0) {
                const int32_t at = (row / node->positions * source->positions + y * w.image[1] + x) * stride;
                for (int64_t v = 0; v < stride / LANES; v++) {
                    const Vector value = ((Vector *)(source->values + at))[v];
                    const Integers wins = (value > best[v]) | (value != value) | -first;
                    best[v] = where(wins, value, best[v]);
                    winners[v] = where(wins, (Vector)((Integers){0} + at), winners[v]);
                }
            }
    }
}

/* A copy, a mean over positions and the last position each add some of the source's rows to one of the node's. */
TUNED static void carry(const Node *node, float *own, const Node *source, float *theirs, int64_t batch, int backwards) {
    const int64_t length = node->kind == COPY ? 1 : source->positions, stride = node->stride;
    const float share = node->kind == MEAN ? 1.0f / length : 1;
    if (!backwards) memset(own, 0, batch * node->positions * stride * sizeof(float));
    for (int64_t row = 0; row < batch * node->positions; row++)
        for (int64_t p = node->kind == LAST_POSITION ? length - 1 : 0; p < length; p++) {
            float *near = own + row * stride, *far = theirs + (row * length + p) * stride;
            float *restrict to = backwards ? far : near, *restrict from = backwards ? near : far;
            for (int64_t c = 0; c < stride; c++) to[c] += share * from[c];
        }
}

/* The input holds the symbols, as floats. The window's first number says how many there are. */
TUNED static void embed(const Node *node, const Node *source, int64_t batch, int backwards) {
    const int64_t width = node->channels;
    if (backwards && !node->weight_gradient) return;
    if (backwards) memset(node->weight_gradient, 0, node->window.image[0] * width * sizeof(float));
    for (int64_t row = 0; row < batch * node->positions; row++) {
        const int64_t at = (int64_t)source->values[row * source->stride] * width;
        if (backwards) add_to(node->weight_gradient + at, node->deltas + row * node->stride, width);
        else memcpy(node->values + row * node->stride, node->weight + at, width * sizeof(float));
    }
}

TUNED void graph_forward(Node *nodes, int64_t count, int64_t batch) {
    for (Node *node = nodes + 1; node < nodes + count; node++) {
        const Node *source = nodes + node->source;
        const int64_t size = batch * node->positions * node->stride;
        float *values = node->values;
        if (node->kind == FILTER) filter_forward(node, source, batch);
        else if (node->kind == NORM) norm_forward(node, source, batch);
        else if (node->kind == RECURRENCE) recurrence_forward(node, source, batch);
        else if (node->kind == MAX_POOL) max_pool(node, source, batch);
        else if (node->kind == EMBEDDING) embed(node, source, batch, 0);
        else carry(node, values, source, source->values, batch, 0);
        if (node->addend >= 0) add_to(values, nodes[node->addend].values, size);
        if (node->relu) for (int64_t i = 0; i < size; i++) values[i] = values[i] < 0 ? 0 : values[i];
        node->reached = 0;
    }
    nodes->reached = 0;
}

/* The last node's deltas must hold the loss's gradient, and every node must lead to it. */
TUNED void graph_backward(Node *nodes, int64_t count, int64_t batch) {
    for (Node *node = nodes + count - 1; node > nodes; node--) {
        Node *source = nodes + node->source;
        const int64_t size = batch * node->positions * node->stride;
        float *deltas = node->deltas;
        const float *values = node->values;
        if (node->relu) for (int64_t i = 0; i < size; i++) deltas[i] = values[i] <= 0 ? 0 : deltas[i];
        if (node->addend >= 0) add_to(reach(nodes + node->addend, batch), deltas, size);
        if (node->kind == FILTER) filter_backward(node, source, batch);
        else if (node->kind == NORM) norm_backward(node, source, batch);
        else if (node->kind == RECURRENCE) recurrence_backward(node, source, batch);
        else if (node->kind == EMBEDDING) embed(node, source, batch, 1);
        else if (node->kind != MAX_POOL) carry(node, node->deltas, source, reach(source, batch), batch, 1);
        else {
            float *below = reach(source, batch);
            const int32_t *winners = node->scratch;
            for (int64_t row = 0; row < size; row += node->stride)
                for (int64_t c = 0; c < node->channels; c++) below[winners[row + c] + c] += deltas[row + c];
        }
    }
}

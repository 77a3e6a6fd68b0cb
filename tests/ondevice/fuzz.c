/* Visits on random plans, with and without damage that has a right checksum. Build it with sanitizers.
 * It prints how often each status came, and then a block of ChaCha20 for the key and nonce of RFC 8439, 2.3.2. */

#include <assert.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>

#define PORTABLE
#define LANES 4
#include "parameters.h"

/* A gap after each part of the block, so that the sanitizer sees one part run into the next. */
static Matrix allocate_apart(Arena *arena, int64_t rows, int64_t columns) {
    const Matrix matrix = allocate(arena, rows, columns), gap = allocate(arena, 1, 64);
    if (arena->memory) ASAN_POISON_MEMORY_REGION(gap.at, 64 * sizeof(float));
    return matrix;
}
#include "convolution.h"
#define allocate allocate_apart
#include "fedkeel.c"

#define MOST_BYTES (1 << 21)

typedef struct {
    uint8_t *at;
    size_t size;
} Bytes;

static uint64_t draws;
static uint32_t below(uint32_t limit) { return derive(7, draws++) % limit; }
static uint32_t from_1_to(uint32_t most) { return 1 + below(most); }
static int one_in(uint32_t times) { return !below(times); }
static Bytes new_bytes(size_t size) { return (Bytes){calloc(size, 1), size}; }

static void fill(Bytes bytes, size_t from) {
    for (size_t at = from; at + sizeof(float) <= bytes.size; at += sizeof(float))
        memcpy(bytes.at + at, &(float){below(200) / 200.0f - 0.5f}, sizeof(float));
}

static PlannedLayer random_layer(const uint32_t *in) {
    PlannedLayer l = {.kind = below(one_in(3) ? KINDS : DROPOUT + 1), .groups = 1, .numbers = {below(4) / 4.0f, 1}};
    memcpy(l.in, in, sizeof l.in), memcpy(l.out, in, sizeof l.out);
    if (l.kind == DROPOUT) l.numbers[0] = 0.3f;
    if (l.kind == LINEAR) l.out[0] = from_1_to(19), l.out[1] = l.out[2] = 1;
    if (l.kind == CONVOLUTION) l.groups = one_in(3) ? in[0] : 1, l.out[0] = l.groups * from_1_to(l.groups > 1 ? 2 : 7);
    for (int axis = 0; axis < 2; axis++) {
        const int is_convolution = l.kind == CONVOLUTION;
        if (l.kind == ADAPTIVE_POOL) l.out[axis + 1] = from_1_to(7);
        if (!has_window(&l)) continue;
        do {
            l.window[axis] = from_1_to(4), l.stride[axis] = from_1_to(3), l.dilation[axis] = is_convolution ? from_1_to(3) : 1;
            l.padding[axis] = below(is_convolution ? 4 : l.window[axis] / 2 + 1);
        } while (l.dilation[axis] * (l.window[axis] - 1) >= bordered(&l, axis));
        l.out[axis + 1] = (bordered(&l, axis) - l.dilation[axis] * (l.window[axis] - 1) - 1) / l.stride[axis] + 1;
    }
    return l;
}

static Bytes random_plan(void) {
    PlannedLayer layers[5];
    PlanHead head = {.id = 1, .loss = below(3), .depth = from_1_to(5)};
    const uint32_t first[3] = {from_1_to(3), from_1_to(7), from_1_to(one_in(4) ? 23 : 7)};
    for (uint32_t i = 0; i < head.depth; i++) {
        PlannedLayer *l = layers + i;
        do *l = random_layer(i ? layers[i - 1].out : first);
        while (i == head.depth - 1 && !head.trained && l->kind > SCALE);
        for (int s = 0; s < 2 && l->kind <= SCALE; s++) {
            l->slots[s].source = one_in(4) ? FROZEN : one_in(4) && (s || l->kind == SCALE) ? ABSENT : TRAINED;
            uint32_t *count = l->slots[s].source == TRAINED ? &head.trained : &head.frozen;
            l->slots[s].at = *count;
            *count += numbers_in(l, s);
        }
    }
    head.byte_channels = one_in(9) ? 0 : one_in(2) ? 1 : first[0];
    const size_t frozen_at = sizeof head + head.depth * sizeof *layers;
    const Bytes plan = new_bytes(frozen_at + (head.frozen + 2 * head.byte_channels) * sizeof(float));
    memcpy(plan.at, &head, sizeof head);
    memcpy(plan.at + sizeof head, layers, head.depth * sizeof *layers);
    fill(plan, frozen_at);
    return plan;
}

static Bytes random_request(uint32_t parameters) {
    RequestHead head = {.plan = 1, .key = draws, .round = from_1_to(9), .method = below(2), .flags = below(64),
                        .batch_size = from_1_to(20), .lr = one_in(9) ? 1e30 : 0.1, .pull = below(2), .weight_decay = below(2),
                        .gradient_clip = below(2), .beta1 = 0.9, .clip = below(2), .bound = below(2)};
    if (one_in(2)) head.steps = from_1_to(3);
    else head.epochs = 1;
    if (head.method == LIPPAX_ADAPTIVE) head.flags &= ~ADAM;
    else head.momentum = below(2) * 0.9;
    head.noise = head.clip * below(2);
    const Bytes request = new_bytes(sizeof head + (1 + head.method) * parameters * sizeof(float));
    memcpy(request.at, &head, sizeof head);
    fill(request, sizeof head);
    return request;
}

/* Changes words among the first `fields` bytes, or the size. Most of what it leaves has a right size and checksum. */
static void finish_message(Bytes *bytes, const char *magic, size_t fields, int is_damaged) {
    static const uint32_t EDGES[] = {0, 1, 2, 3, 8, 255, 256, 257, 65535, 65536, 1 << 26, (1 << 26) + 1, 0x7FFFFFFF,
                                     0x80000000, 0xFFFFFFFE, 0xFFFFFFFF, 0x7F800000, 0x7FC00000, 0x7FF00000, 0x7FEFFFFF};
    for (uint32_t changes = is_damaged ? from_1_to(3) : 0; changes; changes--) {
        uint32_t *word = (uint32_t *)bytes->at + below(least(fields, bytes->size) / 4);
        *word = one_in(2) ? EDGES[below(sizeof EDGES / sizeof *EDGES)] : one_in(2) ? *word + below(5) - 2 : *word ^ 1u << below(32);
    }
    if (is_damaged && one_in(8)) {
        const Bytes resized = new_bytes(one_in(2) ? below(least(bytes->size, 200)) : bytes->size + below(9) - 4);
        memcpy(resized.at, bytes->at, least(resized.size, bytes->size));
        free(bytes->at);
        *bytes = resized;
    }
    if (bytes->size >= sizeof(Envelope)) seal(bytes->at, bytes->size, magic);
    if (is_damaged && bytes->size && one_in(12)) bytes->at[below(least(bytes->size, 24))] ^= 1 << below(8);
}

static fedkeel_status run(const fedkeel_input *input, size_t size, int filling, uint32_t *checksum) {
    const int is_short = one_in(80), is_misaligned = one_in(80);
    uint8_t *memory = malloc(size - is_short + is_misaligned);
    memset(memory, filling, size - is_short + is_misaligned);
    fedkeel_output output;
    const fedkeel_status status = fedkeel_visit(input, memory + is_misaligned, size - is_short, &output);
    assert(status ? !output.reply && !output.reply_size : output.reply_size > sizeof(ReplyHead));
    assert(status || !(is_short || is_misaligned));
    *checksum = status ? 0 : checksum_of(output.reply, output.reply_size) ^ checksum_of(output.state, output.state_size);
    free(memory);
    return status;
}

static fedkeel_status visit_with(Bytes plan, fedkeel_model model) {
    const uint32_t rows = one_in(60) ? 0 : from_1_to(20), are_bytes = below(2), has_labels = model.loss == CROSS_ENTROPY;
    Bytes request = random_request(model.parameters), state = new_bytes(one_in(2) ? sizeof(State) : 0);
    const Bytes inputs = new_bytes(rows * model.inputs * (are_bytes ? 1 : 4) + one_in(60)), entropy = new_bytes(32 - one_in(30));
    const Bytes targets = new_bytes(rows * (has_labels ? 1 : model.outputs) * 4);
    fill(inputs, 0), fill(targets, 0), fill(entropy, 0);
    for (uint32_t i = 0; has_labels && i < rows; i++) ((int32_t *)targets.at)[i] = below(model.outputs);
    if (rows && one_in(30)) ((int32_t *)targets.at)[below(rows)] = has_labels && one_in(2) ? (int32_t)model.outputs : -1;
    if (rows && !are_bytes && one_in(30)) ((float *)inputs.at)[below(rows * model.inputs)] = one_in(2) ? NAN : -INFINITY;
    finish_message(&request, "FKDQ", sizeof(RequestHead) + 8, one_in(4));
    if (state.size) {
        memcpy(state.at, &(State){.plan = 1, .visits = below(9), .norms = {1, 2, 3}}, sizeof(State));
        finish_message(&state, "FKDS", sizeof(State), one_in(6));
    }
    const fedkeel_input input = {plan.at, plan.size, request.at, request.size, state.at, state.size, entropy.at, entropy.size,
                                 inputs.at, inputs.size, targets.at, targets.size, rows, are_bytes, 4, one_in(5), one_in(30)};
    size_t size, most;
    uint32_t first, second;
    fedkeel_status status = fedkeel_memory(plan.at, plan.size, request.at, request.size, &size);
    assert(status || fedkeel_memory(plan.at, plan.size, NULL, 0, &most) || size <= most);
    if (status) assert(run(&input, 64, 0, &first));
    else if (size > MOST_BYTES) status = FEDKEEL_TOO_LARGE;
    else status = run(&input, size, 0xFF, &first);
    /* What the block held makes no difference. */
    if (!status && one_in(8) && !run(&input, size, 0, &second)) assert(first == second);
    free(request.at), free(state.at), free(inputs.at), free(targets.at), free(entropy.at);
    return status;
}

static fedkeel_status one_visit(void) {
    Bytes plan = random_plan();
    finish_message(&plan, "FKDP", sizeof(PlanHead) + ((PlanHead *)plan.at)->depth * sizeof(PlannedLayer), one_in(2));
    fedkeel_model model;
    fedkeel_status status = fedkeel_describe(plan.at, plan.size, &model);
    if (!status) status = greatest(model.inputs, model.outputs) > 9999 || model.parameters > 99999 ? FEDKEEL_TOO_LARGE : visit_with(plan, model);
    free(plan.at);
    return status;
}

static fedkeel_status one_solve(void) {
    static const double SIZES[] = {1, 1, 1, 0, 1e-9, 300, 1e6, 1e200, INFINITY, NAN};
    fedkeel_proximal solver = {.rows = from_1_to(6), .features = from_1_to(6), .lam = SIZES[below(one_in(4) ? 10 : 1)]};
    const uint32_t m = solver.rows, d = solver.features, count = m * d + d + m;
    double *numbers = malloc(count * sizeof(double)), error;
    for (uint32_t i = 0; i < count; i++) numbers[i] = (below(200) / 100.0 - 1) * SIZES[below(one_in(20) ? 10 : 1)];
    solver.matrix = numbers;
    void *block = malloc(fedkeel_proximal_memory(d));
    float *z = malloc(d * sizeof(float));
    uint32_t degraded;
    fedkeel_status status = fedkeel_proximal_prepare(&solver, block, fedkeel_proximal_memory(d));
    if (!status) status = fedkeel_proximal_solve(&solver, numbers + m * d, numbers + m * d + d, one_in(9) ? 1e-12 : 1e-3, z, &error, &degraded);
    free(numbers), free(block), free(z);
    return status;
}

int main(int count, char **arguments) {
    int visits[FEDKEEL_NO_BYTES + 1] = {0}, solves[FEDKEEL_NO_BYTES + 1] = {0};
    for (int left = atoi(arguments[1]); left; left--) visits[one_visit()]++, solves[one_solve()]++;
    for (int status = 0; status <= FEDKEEL_NO_BYTES; status++) printf("%d %d\n", visits[status], solves[status]);
    uint8_t key[32], block[64];
    for (int i = 0; i < 32; i++) key[i] = i;
    chacha20_block(key, 1, (uint8_t[12]){[3] = 0x09, [7] = 0x4A}, block);
    for (int i = 0; i < 64; i++) printf("%02x", block[i]);
    return 0;
}

/* What every compiled step uses: running its instructions, and holding and stepping one client's weights.
 * Exported names are long because a library that is already loaded would take the place of one that it shares. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "../compiled/optimizer.h"
#include "mask.h"
#include "product.h"

enum { ABSOLUTE, FAULT, SCRATCH, VALUES, GRADIENTS, SHARES, KEY, LOSS, FIRST_TENSOR }; /* as in instructions.py */

#define MOST_OPERANDS 64
#define MOST_THREADS 64

int64_t vector_bytes(void) { return VECTOR_BYTES; }

/* An instruction does the parts of its work from `begin` up to `end`. */
typedef void (*Function)(void *const *operands, const int64_t *numbers, int64_t begin, int64_t end);

/* It is followed by each operand's space and its offset there, and then by its numbers. */
typedef struct {
    Function function;
    int64_t extent, is_large, operand_count, number_count;
} Instruction;

typedef struct {
    const int64_t *first, *end;
    char *const *spaces;
    atomic_int threads, arrived, barriers;
} Team;

static void wait_for_all(Team *team, int threads) {
    const int passed = team->barriers;
    if (++team->arrived == threads) team->arrived = 0, team->barriers++;
    for (int spins = 0; team->barriers == passed; spins++)
        if (spins > 2000) sched_yield();
}

/* Large instructions are shared out. The first thread does the others alone. */
static void follow(Team *team, int thread, int threads) {
    int was_shared = 0;
    for (const int64_t *at = team->first; at < team->end;) {
        const Instruction *instruction = (const Instruction *)at;
        const int64_t *places = (const int64_t *)(instruction + 1), *numbers = places + 2 * instruction->operand_count;
        at = numbers + instruction->number_count;
        const int is_shared = threads > 1 && instruction->is_large;
        if (is_shared || was_shared) wait_for_all(team, threads);
        was_shared = is_shared;
        if (!is_shared && (thread || *(int64_t *)team->spaces[FAULT])) continue;
        void *operands[MOST_OPERANDS];
        for (int64_t i = 0; i < instruction->operand_count; i++)
            operands[i] = (void *)((uintptr_t)team->spaces[places[2 * i]] + places[2 * i + 1]);
        const int64_t parts = is_shared ? threads : 1, extent = instruction->extent;
        if (!*(int64_t *)team->spaces[FAULT])
            instruction->function(operands, numbers, extent * thread / parts, extent * (thread + 1) / parts);
    }
}

typedef struct {
    pthread_t handle;
    Team *team;
    int thread;
} Member;

static void *join_team(void *argument) {
    const Member *member = argument;
    while (!member->team->threads) sched_yield();
    follow(member->team, member->thread, member->team->threads);
    return 0;
}

/* Returns whether an index was out of range, or a condition was not as in the trace. Nothing is done after that. */
int64_t run_instructions(const int64_t *first, const int64_t *end, char *const *spaces, int64_t threads) {
    Team team = {first, end, spaces};
    Member members[MOST_THREADS];
    int started = 1;
    for (; started < LEAST(threads, MOST_THREADS); started++) {
        members[started] = (Member){.team = &team, .thread = started};
        if (pthread_create(&members[started].handle, 0, join_team, members + started)) break;
    }
    team.threads = started;
    follow(&team, 0, started);
    for (int i = 1; i < started; i++) pthread_join(members[i].handle, 0);
    return *(int64_t *)spaces[FAULT];
}

/* A client holds it as [outer, columns, rows], where PyTorch has [outer, rows, columns]. weights.py mirrors this. */
typedef struct {
    int64_t flat_at, held_at, outer, rows, columns;
    int64_t is_stepped, steps; /* the second counts those that it has taken */
    double rate, decay;
} Parameter;

static void transpose(REAL *restrict out, const REAL *restrict in, int64_t rows, int64_t columns) {
    for (int64_t top = 0; top < rows; top += 64) {
        const int64_t bottom = LEAST(rows, top + 64), whole = top + (bottom - top) / 4 * 4;
        int64_t j = 0;
        for (; j + 4 <= columns; j += 4)
            for (int64_t i = top; i < whole; i += 4) transpose_quads(out + j * rows + i, rows, in + i * columns + j, columns);
        for (int64_t c = 0; c < columns; c++)
            for (int64_t i = c < j ? whole : top; i < bottom; i++) out[c * rows + i] = in[i * columns + c];
    }
}

void load_weights(const Parameter *parameters, int64_t count, REAL *held, const REAL *flat) {
    for (const Parameter *p = parameters; p < parameters + count; p++)
        for (int64_t o = 0, size = p->rows * p->columns; o < p->outer; o++) {
            if (p->rows == 1) memcpy(held + p->held_at + o * size, flat + p->flat_at + o * size, size * sizeof(REAL));
            else transpose(held + p->held_at + o * size, flat + p->flat_at + o * size, p->rows, p->columns);
        }
}

/* The other way, less `start` unless that is NULL. */
void store_weights(const Parameter *parameters, int64_t count, REAL *flat, const REAL *held, const REAL *start) {
    for (const Parameter *p = parameters; p < parameters + count; p++)
        for (int64_t o = 0, size = p->rows * p->columns; o < p->outer; o++) {
            REAL *out = flat + p->flat_at + o * size;
            const REAL *in = held + p->held_at + o * size;
            if (p->rows > 1) transpose(out, in, p->columns, p->rows), in = out;
            if (start) for (int64_t i = 0; i < size; i++) out[i] = in[i] - start[p->flat_at + o * size + i];
            else if (in != out) memcpy(out, in, size * sizeof(REAL));
        }
}

typedef struct {
    Optimizer optimizer;
    double lr, clip; /* 0 for no clipping */
    REAL *values, *gradients, *offsets, *first, *second;
} Client;

static Stretch stretch_of(const Client *c, const Parameter *p) {
#define AT(vector) (c->vector ? c->vector + p->held_at : 0)
    return (Stretch){AT(values), AT(first), AT(second), AT(gradients), AT(offsets), p->outer * p->rows * p->columns, p->decay};
#undef AT
}

void step_weights(Parameter *parameters, int64_t count, const Client *client) {
    double squares = 0;
    for (Parameter *p = parameters; client->clip && p < parameters + count; p++)
        if (p->is_stepped) squares += direction_squares(stretch_of(client, p));
    const double shrink = client->clip && !(sqrt(squares) <= client->clip) ? client->clip / sqrt(squares) : 1;
    for (Parameter *p = parameters; p < parameters + count; p++)
        if (p->is_stepped) optimizer_step(&client->optimizer, stretch_of(client, p), client->lr * p->rate, shrink, ++p->steps);
}

/* One batch: its instructions and their scratch, and the rows that it has with and without padding. */
typedef struct {
    const int64_t *first, *end;
    char *scratch;
    int64_t threads, rows, size;
    uint64_t key;
} Batch;

/* whole_block.py mirrors this. With a stride of 0 all clients share the start, and offsets may be NULL. */
typedef struct {
    int64_t clients, buffers, tensors;
    const int64_t *steps, *strides; /* for each client; and in bytes, for each buffer's clients and each tensor's rows */
    const Batch *batches;
    const double *lr;
    const REAL *starts, *offsets;
    REAL *moves;
    double *loss_sums;
    int64_t start_stride, size, held_size;
} Block;

/* All of a block's steps, for when they are too short to return to Python between them. Returns as `run_instructions` does. */
int train(Parameter *parameters, int64_t count, Client *client, char **spaces, const Block *block) {
    const Batch *batch = block->batches;
    for (int64_t c = 0; c < block->clients; c++) {
        const REAL *start = block->starts + c * block->start_stride;
        load_weights(parameters, count, client->values, start);
        if (block->offsets) load_weights(parameters, count, client->offsets, block->offsets + c * block->size);
        if (client->first) memset(client->first, 0, block->held_size * sizeof(REAL));
        if (client->second) memset(client->second, 0, block->held_size * sizeof(REAL));
        for (int64_t i = 0; i < count; i++) parameters[i].steps = 0;
        client->lr = block->lr[c];
        for (const Batch *last = batch + block->steps[c]; batch < last; batch++) {
            spaces[SCRATCH] = batch->scratch;
            *(uint64_t *)spaces[KEY] = batch->key;
            for (int64_t i = 0; i < batch->rows; i++) ((REAL *)spaces[SHARES])[i] = (REAL)(i < batch->size) / batch->size;
            if (run_instructions(batch->first, batch->end, spaces, batch->threads)) return 1;
            step_weights(parameters, count, client);
            block->loss_sums[c] += *(REAL *)spaces[LOSS];
            for (int64_t i = block->buffers; i < block->buffers + block->tensors; i++)
                spaces[FIRST_TENSOR + i] += batch->rows * block->strides[i];
        }
        store_weights(parameters, count, block->moves + c * block->size, client->values, start);
        for (int64_t i = 0; i < block->buffers; i++) spaces[FIRST_TENSOR + i] += block->strides[i];
    }
    return 0;
}

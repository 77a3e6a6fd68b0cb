/* The device runtime's one file to compile: what fedkeel.h declares, with the checks of what the caller passes. */

#ifdef __FAST_MATH__
#error "The checks need NaN and infinity, so compile without -ffast-math."
#endif

#define PORTABLE
#ifdef __AVX__
#define LANES 8
#else
#define LANES 4
#endif
/* The kernels' headers have more than a device needs. */
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#include "proximal.h"
#include "training.h"

#ifdef __wasm__
#define EXPORTED(name) __attribute__((export_name(#name)))
#else
#define EXPORTED(name)
#endif

#define MOST_ROWS (1 << 24)
#define LARGEST_BLOCK INT32_MAX

EXPORTED(fedkeel_explain)
const char *fedkeel_explain(int status) {
    switch (status) {
    case FEDKEEL_OK: return "It succeeded.";
    case FEDKEEL_BAD_ARGUMENT: return "An argument is missing or out of range, or an input lies in the block.";
    case FEDKEEL_OTHER_VERSION: return "A message has another version of the format than this library.";
    case FEDKEEL_BAD_PLAN: return "The plan is cut short, too long or damaged, or is no plan.";
    case FEDKEEL_BAD_REQUEST: return "The request is cut short, too long or damaged, or is no request.";
    case FEDKEEL_FOREIGN_REQUEST: return "The request is for another plan: another model, or other preprocessing.";
    case FEDKEEL_BAD_STATE: return "The state is cut short, too long or damaged, or is no state.";
    case FEDKEEL_FOREIGN_STATE: return "The state is from another run or plan.";
    case FEDKEEL_BAD_ROWS: return "There are no rows or too many, or their sizes do not fit the plan.";
    case FEDKEEL_BAD_LABEL: return "A label is not one of the model's classes, or a target is not finite.";
    case FEDKEEL_TOO_LITTLE_MEMORY: return "The block is too small.";
    case FEDKEEL_MISALIGNED: return "The block or the targets are not aligned.";
    case FEDKEEL_TOO_LARGE: return "The model is too large for the device runtime.";
    case FEDKEEL_TOO_MANY_STEPS: return "The request asks for more steps than this device takes.";
    case FEDKEEL_NO_ENTROPY: return "Noise needs 32 bytes of entropy that are not all zero.";
    case FEDKEEL_ILL_CONDITIONED: return "The system's condition number is over 1e4, even with lam lowered.";
    case FEDKEEL_INACCURATE: return "The solution's error is over the tolerance.";
    case FEDKEEL_OUT_OF_RANGE: return "A number is not finite, or is outside the range of float32.";
    case FEDKEEL_BAD_INPUT: return "An input is NaN or infinite.";
    case FEDKEEL_NO_BYTES: return "This plan's inputs cannot be bytes. Give floats.";
    default: return "There is no such status.";
    }
}

EXPORTED(fedkeel_describe)
fedkeel_status fedkeel_describe(const void *bytes, size_t size, fedkeel_model *model) {
    Plan plan;
    REQUIRE(model, FEDKEEL_BAD_ARGUMENT);
    TRY(read_plan(bytes, size, &plan));
    *model = (fedkeel_model){plan.inputs, plan.outputs, plan.head.loss, plan.head.trained};
    return FEDKEEL_OK;
}

static fedkeel_status measure(const Plan *plan, const RequestHead *request, size_t *bytes) {
    Arena arena = {0};
    lay_out(&arena, plan, request);
    REQUIRE(arena.used <= LARGEST_BLOCK / (int64_t)sizeof(float), FEDKEEL_TOO_LARGE);
    *bytes = arena.used * sizeof(float);
    return FEDKEEL_OK;
}

EXPORTED(fedkeel_memory)
fedkeel_status fedkeel_memory(const void *plan_bytes, size_t plan_size, const void *request_bytes, size_t request_size,
                              size_t *bytes) {
    Plan plan;
    Request request = {.head = {.flags = ADAM | HALF_STEPS, .pull = 1}};
    REQUIRE(bytes, FEDKEEL_BAD_ARGUMENT);
    *bytes = 0;
    TRY(read_plan(plan_bytes, plan_size, &plan));
    if (request_bytes) TRY(read_request(request_bytes, request_size, &plan, &request));
    return measure(&plan, &request.head, bytes);
}

static fedkeel_status check_block(const void *block, size_t size, size_t needed) {
    REQUIRE(block && size >= needed, FEDKEEL_TOO_LITTLE_MEMORY);
    return (uintptr_t)block % FEDKEEL_ALIGNMENT ? FEDKEEL_MISALIGNED : FEDKEEL_OK;
}

static int overlap(const void *a, size_t a_size, const void *b, size_t b_size) {
    return a_size && ((uintptr_t)a - (uintptr_t)b < b_size || (uintptr_t)b - (uintptr_t)a < a_size);
}

static int lies_in_block(const fedkeel_input *in, const void *block, size_t size) {
    return overlap(in, sizeof *in, block, size) || overlap(in->plan, in->plan_size, block, size) ||
           overlap(in->request, in->request_size, block, size) || overlap(in->entropy, in->entropy_size, block, size) ||
           overlap(in->inputs, in->inputs_size, block, size) || overlap(in->targets, in->targets_size, block, size);
}

static fedkeel_status check_rows(const fedkeel_input *in, const Plan *plan) {
    const int has_labels = plan->head.loss == CROSS_ENTROPY;
    const uint64_t rows = in->rows, targets = rows * (has_labels ? 1 : plan->outputs);
    REQUIRE(rows && rows <= MOST_ROWS && in->inputs && in->targets, FEDKEEL_BAD_ROWS);
    REQUIRE(!in->inputs_are_bytes || plan->head.byte_channels, FEDKEEL_NO_BYTES);
    REQUIRE(in->inputs_size == rows * plan->inputs * (in->inputs_are_bytes ? 1 : sizeof(float)), FEDKEEL_BAD_ROWS);
    REQUIRE(in->targets_size == targets * sizeof(float), FEDKEEL_BAD_ROWS);
    REQUIRE((uintptr_t)in->targets % sizeof(float) == 0, FEDKEEL_MISALIGNED);
    for (uint64_t i = 0; i < targets; i++)
        REQUIRE(has_labels ? ((const uint32_t *)in->targets)[i] < plan->outputs : isfinite(((const float *)in->targets)[i]),
                FEDKEEL_BAD_LABEL);
    const size_t numbers = in->inputs_are_bytes ? 0 : in->inputs_size / sizeof(float);
    for (size_t i = 0; i < numbers; i++) REQUIRE(isfinite(float_at(in->inputs, i)), FEDKEEL_BAD_INPUT);
    return FEDKEEL_OK;
}

static fedkeel_status count_steps(Visit *v) {
    const RequestHead *request = &v->request.head;
    v->steps_per_epoch = ((int64_t)v->input->rows + request->batch_size - 1) / request->batch_size;
    v->steps = request->steps ? request->steps : request->epochs * v->steps_per_epoch;
    return v->steps <= (v->input->most_steps ? v->input->most_steps : UINT32_MAX) ? FEDKEEL_OK : FEDKEEL_TOO_MANY_STEPS;
}

static void answer(const Visit *v, Privacy privacy, fedkeel_output *output) {
    const RequestHead *request = &v->request.head;
    float *residual = (float *)(v->net.reply + sizeof(ReplyHead));
    ReplyHead head = {.plan = request->plan, .run = request->run, .key = request->key, .round = request->round,
                      .numbers = v->plan.head.trained};
    write_residual(v, residual);
    /* No noise covers these figures. */
    if (privacy.noise || request->flags & WITHHOLD) {
        head.flags = IS_WITHHELD | (privacy.noise ? IS_NOISED : 0);
    } else {
        head.rows = v->input->rows, head.steps = v->steps;
        head.loss = v->loss, head.norm = norm_of(residual, head.numbers), head.noise = v->noise;
    }
    protect(residual, head.numbers, privacy, v->input->entropy, request);
    output->reply = v->net.reply;
    output->reply_size = write_reply(v->net.reply, &head, request);
    output->degraded = (head.flags & IS_DEGRADED) != 0;
    output->loss = v->loss;
}

EXPORTED(fedkeel_visit)
fedkeel_status fedkeel_visit(const fedkeel_input *input, void *block, size_t block_size, fedkeel_output *output) {
    REQUIRE(output, FEDKEEL_BAD_ARGUMENT);
    *output = (fedkeel_output){0};
    REQUIRE(input, FEDKEEL_BAD_ARGUMENT);
    Visit v = {.input = input};
    const RequestHead *request = &v.request.head;
    Privacy privacy;
    size_t needed;
    TRY(read_plan(input->plan, input->plan_size, &v.plan));
    TRY(read_request(input->request, input->request_size, &v.plan, &v.request));
    TRY(read_state(input->state, input->state_size, request, &v.state));
    TRY(agree_on_privacy(input, request, &privacy));
    TRY(check_rows(input, &v.plan));
    TRY(count_steps(&v));
    TRY(measure(&v.plan, request, &needed));
    TRY(check_block(block, block_size, needed));
    REQUIRE(!lies_in_block(input, block, needed), FEDKEEL_BAD_ARGUMENT);

    const State before = v.state;
    Arena arena = {memset(block, 0, needed), 0};
    v.net = lay_out(&arena, &v.plan, request);
    train(&v);
    answer(&v, privacy, output);
    if (request->method == LIPPAX_ADAPTIVE) {
        /* A server that sees only noise accepts even a visit that overflowed, which must not spoil the later ones. */
        memcpy(v.net.state, isfinite(v.state.norms[0]) ? &v.state : &before, sizeof(State));
        seal(v.net.state, sizeof(State), "FKDS");
        output->state = v.net.state, output->state_size = sizeof(State);
    }
    return FEDKEEL_OK;
}

EXPORTED(fedkeel_proximal_memory)
size_t fedkeel_proximal_memory(uint32_t features) { return features <= MOST_FEATURES ? proximal_bytes(features) : 0; }

static int is_proximal_problem(const fedkeel_proximal *s) {
    return s && s->matrix && s->rows && fedkeel_proximal_memory(s->features) && s->lam > 0 && isfinite(s->lam);
}

EXPORTED(fedkeel_proximal_prepare)
fedkeel_status fedkeel_proximal_prepare(fedkeel_proximal *solver, void *block, size_t block_size) {
    REQUIRE(is_proximal_problem(solver), FEDKEEL_BAD_ARGUMENT);
    solver->half = NULL;
    TRY(check_block(block, block_size, proximal_bytes(solver->features)));
    return prepare_proximal(solver, block);
}

EXPORTED(fedkeel_proximal_solve)
fedkeel_status fedkeel_proximal_solve(const fedkeel_proximal *solver, const double *v, const double *u, double tolerance,
                                      float *z, double *error, uint32_t *degraded) {
    REQUIRE(is_proximal_problem(solver) && solver->half && solver->scratch, FEDKEEL_BAD_ARGUMENT);
    REQUIRE(v && u && z && error && degraded && tolerance > 0, FEDKEEL_BAD_ARGUMENT);
    return solve_proximal(solver, v, u, tolerance, z, error, degraded);
}

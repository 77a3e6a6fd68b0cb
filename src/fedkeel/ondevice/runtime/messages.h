/* The request, the device's state and the reply. */

#pragma once

#include "half.h"
#include "noise.h"
#include "plan.h"

#define VISITS_REMEMBERED 5
#define HALF_TOLERANCE 1e-3 /* of a residual's norm: what float16 may take from it and still be safe */

enum { DESCENT, LIPPAX_ADAPTIVE };
enum { ADAM = 1, NESTEROV = 2, HALF_REPLY = 4, HALF_STEPS = 8, KEYS_BY_BATCH = 16, WITHHOLD = 32, REQUEST_FLAGS = 63 };
enum { IS_HALF = 1, IS_DEGRADED = 2, IS_WITHHELD = 4, IS_NOISED = 8 };

typedef struct {
    Envelope envelope;
    uint64_t plan, run, key;
    uint32_t round, method, flags, batch_size, steps, epochs;
    double lr, pull, weight_decay, gradient_clip, momentum, beta1, beta2, decoupled_decay;
    double noise_prior, decay, clip, noise, bound;
} RequestHead;

typedef struct {
    RequestHead head;
    const uint8_t *model, *last_step;
} Request;

typedef struct {
    Envelope envelope;
    uint64_t plan, run;
    uint32_t visits;
    float norms[VISITS_REMEMBERED]; /* the latest first */
} State;

typedef struct {
    Envelope envelope;
    uint64_t plan, run, key;
    uint32_t round, flags, rows, steps;
    float loss, norm, noise;
    uint32_t numbers;
} ReplyHead;

_Static_assert(sizeof(RequestHead) == 168 && sizeof(State) == FEDKEEL_STATE_BYTES && sizeof(ReplyHead) == 72,
               "These are the format's own sizes.");

static int settings_are_valid(const RequestHead *r) {
    const double numbers[] = {r->lr, r->pull, r->weight_decay, r->gradient_clip, r->momentum, r->beta1, r->beta2,
                              r->decoupled_decay, r->noise_prior, r->decay, r->clip, r->noise, r->bound};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (!(numbers[i] >= 0 && numbers[i] < INFINITY)) return 0;
    const int is_plain = !(r->flags & ADAM || r->momentum || r->decoupled_decay);
    return r->round && r->batch_size && !r->steps != !r->epochs && r->flags <= REQUEST_FLAGS &&
           (r->method == DESCENT || (r->method == LIPPAX_ADAPTIVE && is_plain)) && r->momentum < 1 && r->beta1 < 1 &&
           r->beta2 < 1 && (r->clip || !r->noise);
}

static fedkeel_status read_request(const uint8_t *bytes, size_t size, const Plan *plan, Request *request) {
    const RequestHead *head = &request->head;
    TRY(open_message(bytes, size, "FKDQ", &request->head, sizeof *head, FEDKEEL_BAD_REQUEST));
    REQUIRE(head->plan == plan->head.id, FEDKEEL_FOREIGN_REQUEST);
    const size_t model_size = plan->head.trained * sizeof(float), vectors = head->method == LIPPAX_ADAPTIVE ? 2 : 1;
    REQUIRE(settings_are_valid(head) && size == sizeof *head + vectors * model_size, FEDKEEL_BAD_REQUEST);
    request->model = bytes + sizeof *head;
    request->last_step = head->method == LIPPAX_ADAPTIVE ? request->model + model_size : NULL;
    return FEDKEEL_OK;
}

/* No bytes stand for a device's first visit. */
static fedkeel_status read_state(const uint8_t *bytes, size_t size, const RequestHead *request, State *state) {
    *state = (State){.plan = request->plan, .run = request->run};
    if (!size) return FEDKEEL_OK;
    TRY(open_message(bytes, size, "FKDS", state, sizeof *state, FEDKEEL_BAD_STATE));
    REQUIRE(size == sizeof *state && state->visits < UINT32_MAX, FEDKEEL_BAD_STATE);
    for (int i = 0; i < VISITS_REMEMBERED; i++) REQUIRE(state->norms[i] >= 0 && isfinite(state->norms[i]), FEDKEEL_BAD_STATE);
    REQUIRE(state->plan == request->plan && state->run == request->run, FEDKEEL_FOREIGN_STATE);
    return FEDKEEL_OK;
}

/* The stricter of the request's and the device's own. */
typedef struct {
    double clip, noise;
} Privacy;

static fedkeel_status agree_on_privacy(const fedkeel_input *input, const RequestHead *request, Privacy *privacy) {
    const double clip = input->most_clip, noise = input->least_noise;
    REQUIRE(clip >= 0 && noise >= 0 && isfinite(clip) && isfinite(noise) && (clip || !noise), FEDKEEL_BAD_ARGUMENT);
    privacy->clip = clip && (!request->clip || clip < request->clip) ? clip : request->clip;
    privacy->noise = noise > request->noise ? noise : request->noise;
    if (!privacy->noise) return FEDKEEL_OK;
    /* A clip so small that the noise underflows in float would let a server go around the device's least noise. */
    REQUIRE(privacy->clip >= 0x1p-100 && privacy->noise * privacy->clip >= 0x1p-100, FEDKEEL_BAD_REQUEST);
    const uint8_t unfilled[FEDKEEL_ENTROPY_BYTES] = {0};
    REQUIRE(input->entropy && input->entropy_size >= sizeof unfilled, FEDKEEL_NO_ENTROPY);
    return memcmp(input->entropy, unfilled, sizeof unfilled) ? FEDKEEL_OK : FEDKEEL_NO_ENTROPY;
}

static double norm_of(const float *values, int64_t count) {
    double squares = 0;
    for (int64_t i = 0; i < count; i++) squares += (double)values[i] * values[i];
    /* It overflows where PyTorch's would. */
    return isfinite((float)squares) ? sqrt(squares) : INFINITY;
}

/* A bound of 0 is none. A norm that has overflowed leaves NaN, and not quietly zero. */
static void clip_to(double bound, float *values, int64_t count) {
    const double norm = bound ? norm_of(values, count) : 0;
    for (int64_t i = 0; norm > bound && i < count; i++) values[i] = isfinite(norm) ? values[i] * (bound / norm) : NAN;
}

static void protect(float *residual, int64_t count, Privacy privacy, const void *entropy, const RequestHead *request) {
    /* Dropping out on a residual that is not finite would tell the server something that no noise covers. */
    if (privacy.noise && !isfinite(norm_of(residual, count))) memset(residual, 0, count * sizeof(float));
    clip_to(privacy.clip, residual, count);
    const uint32_t nonce[3] = {(uint32_t)request->key, request->key >> 32, request->round};
    if (privacy.noise) add_noise(residual, count, privacy.noise * privacy.clip, entropy, nonce);
    clip_to(request->bound, residual, count);
}

static int half_is_safe(const float *values, int64_t count) {
    double lost = 0, squares = 0;
    for (int64_t i = 0; i < count; i++) {
        const double value = values[i], error = value - from_half(to_half(value));
        lost += error * error;
        squares += value * value;
    }
    return lost <= HALF_TOLERANCE * HALF_TOLERANCE * squares;
}

/* The residual lies in the reply already, as floats behind the room for its head. Returns the reply's size. */
static size_t write_reply(uint8_t *reply, ReplyHead *head, const RequestHead *request) {
    uint8_t *numbers = reply + sizeof *head;
    if (request->flags & HALF_STEPS) head->flags |= IS_DEGRADED;
    if (request->flags & HALF_REPLY) head->flags |= half_is_safe((float *)numbers, head->numbers) ? IS_HALF : IS_DEGRADED;
    for (int64_t i = 0; head->flags & IS_HALF && i < head->numbers; i++) {
        const uint16_t half = to_half(float_at(numbers, i));
        memcpy(numbers + i * sizeof half, &half, sizeof half);
    }
    const size_t size = sizeof *head + head->numbers * (head->flags & IS_HALF ? sizeof(uint16_t) : sizeof(float));
    memcpy(reply, head, sizeof *head);
    seal(reply, size, "FKDR");
    return size;
}

/* fedkeel's device runtime: one client's visit of federated training, from a request's bytes to a reply's.
 *
 * It allocates nothing, keeps nothing between calls and does no input or output. Calls with different blocks may run
 * at the same time. Compile fedkeel.c with GCC or Clang, without -ffast-math, and link the maths library. */

#ifndef FEDKEEL_H
#define FEDKEEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FEDKEEL_FORMAT 1         /* the version of the plan, the request, the state and the reply */
#define FEDKEEL_ALIGNMENT 16     /* of the block, in bytes */
#define FEDKEEL_ENTROPY_BYTES 32
#define FEDKEEL_STATE_BYTES 56

typedef enum {
    FEDKEEL_OK,
    FEDKEEL_BAD_ARGUMENT,
    FEDKEEL_OTHER_VERSION,
    FEDKEEL_BAD_PLAN,
    FEDKEEL_BAD_REQUEST,
    FEDKEEL_FOREIGN_REQUEST,
    FEDKEEL_BAD_STATE,
    FEDKEEL_FOREIGN_STATE,
    FEDKEEL_BAD_ROWS,
    FEDKEEL_BAD_LABEL,
    FEDKEEL_TOO_LITTLE_MEMORY,
    FEDKEEL_MISALIGNED,
    FEDKEEL_TOO_LARGE,
    FEDKEEL_TOO_MANY_STEPS,
    FEDKEEL_NO_ENTROPY,
    FEDKEEL_ILL_CONDITIONED,
    FEDKEEL_INACCURATE,
    FEDKEEL_OUT_OF_RANGE,
    FEDKEEL_BAD_INPUT,
    FEDKEEL_NO_BYTES
} fedkeel_status;

/* A sentence on what a status means. */
const char *fedkeel_explain(int status);

enum { FEDKEEL_CROSS_ENTROPY, FEDKEEL_MSE, FEDKEEL_BCE };

typedef struct {
    uint32_t inputs, outputs; /* numbers in a row */
    uint32_t loss;
    uint32_t parameters; /* those that train */
} fedkeel_model;

fedkeel_status fedkeel_describe(const void *plan, size_t plan_size, fedkeel_model *model);

/* The size of the block for this request, or for any request if that is NULL. The rows make no difference. */
fedkeel_status fedkeel_memory(const void *plan, size_t plan_size, const void *request, size_t request_size, size_t *bytes);

/* All sizes are in bytes. Set to zero whatever you do not use. */
typedef struct {
    const void *plan;
    size_t plan_size;
    const void *request;
    size_t request_size;
    const void *state; /* from this device's last accepted visit in the run, if there was one */
    size_t state_size;
    const void *entropy; /* new secret random bytes from the system, for any visit that adds noise */
    size_t entropy_size;
    const void *inputs; /* row after row, channels first, as finite float or as uint8_t */
    size_t inputs_size;
    const void *targets; /* for cross-entropy an int32_t for each row, and otherwise a float for each output */
    size_t targets_size;
    uint32_t rows;
    uint32_t inputs_are_bytes; /* the plan then scales and shifts them, as the run did. Not every plan takes bytes */
    /* The device's own limits, which hold whatever the request says. */
    uint32_t most_steps;
    float most_clip;   /* on the residual's norm */
    float least_noise; /* its standard deviation as a multiple of the clip. It needs most_clip */
} fedkeel_input;

/* The reply and the state lie in the block, and last until that is used again. */
typedef struct {
    const uint8_t *reply;
    size_t reply_size;
    const uint8_t *state; /* keep it once the server has taken the reply */
    size_t state_size;    /* 0 if the algorithm has no state */
    uint32_t degraded;
    float loss; /* the mean over the batches. It is given here even if the reply withholds it */
} fedkeel_output;

/* Unless it returns FEDKEEL_OK, the output is empty. Of the input, only the state may lie in the block. */
fedkeel_status fedkeel_visit(const fedkeel_input *input, void *block, size_t block_size, fedkeel_output *output);

/* The proximal solve: the z that minimises |z - v|^2 + lam |W z + u|^2, for one W and any number of v and u. */
typedef struct {
    const double *matrix; /* W, row after row. It stays the caller's */
    uint32_t rows, features;
    double lam, condition;
    /* The inverse of I + lam W^T W in float16 and in float32, and the norm of what rounding took from each. */
    const uint16_t *half;
    const float *single; /* or NULL, never to fall back */
    double half_rounding, single_rounding;
    double *scratch; /* room for 4 numbers for each feature */
} fedkeel_proximal;

/* The size of a solver's block, or 0 unless there are from 1 to 4,096 features. */
size_t fedkeel_proximal_memory(uint32_t features);

/* Given the first four fields, it fills in the others, with pointers into the block. While the condition number is
 * over 1e4 it multiplies lam by 0.8, three times at most. */
fedkeel_status fedkeel_proximal_prepare(fedkeel_proximal *solver, void *block, size_t block_size);

/* `error` bounds the distance to the exact solution, relative to |z|. If float16 leaves it over the tolerance, float32
 * is used and `degraded` is set. */
fedkeel_status fedkeel_proximal_solve(const fedkeel_proximal *solver, const double *v, const double *u, double tolerance,
                                      float *z, double *error, uint32_t *degraded);

#ifdef __cplusplus
}
#endif

#endif

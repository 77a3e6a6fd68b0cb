/* The local optimiser of optimizer.py, on a stretch of numbers in any order. structs.py mirrors `Optimizer`. */

#pragma once

#include <math.h>
#include <stdint.h>

#ifndef REAL
#define REAL float
#endif
#ifndef TUNED
#define TUNED
#endif

#define ADAM_EPSILON 1e-8
#define SQRT(x) _Generic((x), float: sqrtf, default: sqrt)(x)

typedef struct {
    int64_t adam, nesterov;
    double momentum, beta1, beta2, decoupled_decay;
} Optimizer;

/* The objective's gradient is `gradient + decay value + offset`, and offset may be NULL. `first` is the velocity or
 * Adam's first moment, and `second` Adam's second. */
typedef struct {
    REAL *value, *first, *second;
    const REAL *gradient, *offset;
    int64_t size;
    REAL decay;
} Stretch;

#define EACH_DIRECTION(statement) \
    do { \
        if (offset) for (int64_t i = 0; i < size; i++) { \
            const REAL direction = (gradient[i] + decay * value[i] + offset[i]) * shrink; \
            statement; \
        } else for (int64_t i = 0; i < size; i++) { \
            const REAL direction = (gradient[i] + decay * value[i]) * shrink; \
            statement; \
        } \
    } while (0)

/* One step. `shrink` is what clipping leaves of the gradient, and `count` the steps so far, this one included. */
TUNED static void optimizer_step(const Optimizer *rule, Stretch stretch, REAL lr, REAL shrink, double count) {
    REAL *restrict value = stretch.value, *restrict first = stretch.first, *restrict second = stretch.second;
    const REAL *restrict gradient = stretch.gradient, *restrict offset = stretch.offset;
    const int64_t size = stretch.size;
    const REAL decay = stretch.decay, decoupled = rule->decoupled_decay, momentum = rule->momentum;
    if (rule->adam) {
        const REAL fresh1 = 1 - rule->beta1, beta2 = rule->beta2, fresh2 = 1 - rule->beta2, epsilon = ADAM_EPSILON;
        const REAL unbias1 = 1 / (1 - pow(rule->beta1, count)), unbias2 = 1 / (1 - pow(rule->beta2, count));
        EACH_DIRECTION(
            first[i] += fresh1 * (direction - first[i]);
            second[i] = beta2 * second[i] + fresh2 * direction * direction;
            value[i] -= lr * (unbias1 * first[i] / (SQRT(unbias2 * second[i]) + epsilon) + decoupled * value[i]));
    } else if (momentum) {
        const REAL own = rule->nesterov ? 1 : 0, carried = rule->nesterov ? momentum : 1;
        EACH_DIRECTION(
            first[i] = momentum * first[i] + direction;
            value[i] -= lr * (own * direction + carried * first[i] + decoupled * value[i]));
    } else {
        EACH_DIRECTION(value[i] -= lr * (direction + decoupled * value[i]));
    }
}

/* The squared norm of the objective's gradient, for clipping. */
TUNED static double direction_squares(Stretch stretch) {
    enum { SUMS = 16 }; /* independent ones, which the compiler may keep in vectors without reordering any */
    double sums[SUMS] = {0}, total = 0;
    for (int64_t begin = 0; begin < stretch.size; begin += SUMS) {
        const REAL *value = stretch.value + begin, *gradient = stretch.gradient + begin;
        const REAL *offset = stretch.offset ? stretch.offset + begin : 0;
        const REAL decay = stretch.decay, shrink = 1;
        const int64_t size = stretch.size - begin < SUMS ? stretch.size - begin : SUMS;
        EACH_DIRECTION(sums[i] += (double)direction * direction);
    }
    for (int i = 0; i < SUMS; i++) total += sums[i];
    return total;
}

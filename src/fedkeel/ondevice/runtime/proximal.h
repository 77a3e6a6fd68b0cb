/* The proximal solve for an affine operator: (I + lam W^T W) z = v - lam W^T u, by a stored inverse. */

#pragma once

#include "bytes.h"
#include "half.h"

#define MOST_FEATURES 4096
#define WORST_CONDITION 1e4
#define BISECTIONS 40

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

/* Cholesky's factor of `diagonal I + factor gram`, in the lower triangle. Returns whether that is positive definite. */
static int factorise(const double *gram, double diagonal, double factor, double *lower, int64_t d) {
    for (int64_t i = 0; i < d; i++)
        for (int64_t j = 0; j <= i; j++) {
            const double rest = factor * gram[i * d + j] + (i == j ? diagonal : 0) - dot(lower + i * d, lower + j * d, j);
            if (i == j && !(rest > 0)) return 0;
            lower[i * d + j] = i == j ? sqrt(rest) : rest / lower[j * d + j];
        }
    return 1;
}

/* The largest eigenvalue of `sign gram`, which lies between `low` and `high`. */
static double top_eigenvalue(const double *gram, double sign, double low, double high, double *room, int64_t d) {
    for (int i = 0; i < BISECTIONS; i++) {
        const double middle = (low + high) / 2;
        if (factorise(gram, middle, -sign, room, d)) high = middle;
        else low = middle;
    }
    return (low + high) / 2;
}

static fedkeel_status guard_condition(fedkeel_proximal *s, const double *gram, double *room) {
    const int64_t d = s->features;
    double trace = 0;
    for (int64_t i = 0; i < d; i++) trace += gram[i * d + i];
    REQUIRE(isfinite(s->lam * trace), FEDKEEL_OUT_OF_RANGE);
    const double most = top_eigenvalue(gram, 1, 0, trace, room, d), lowest = -top_eigenvalue(gram, -1, -most, 0, room, d);
    double lam = s->lam;
    for (int lowered = 0; lowered <= 3; lowered++, lam *= 0.8) {
        s->condition = (1 + lam * most) / (1 + lam * lowest);
        if (s->condition > WORST_CONDITION) continue;
        s->lam = lam;
        return FEDKEEL_OK;
    }
    return FEDKEEL_ILL_CONDITIONED;
}

/* One column of the inverse, which is also its row. */
static void invert_column(const double *lower, int64_t d, int64_t column, double *x) {
    for (int64_t i = 0; i < d; i++) x[i] = ((i == column) - dot(lower + i * d, x, i)) / lower[i * d + i];
    for (int64_t i = d - 1; i >= 0; i--) {
        x[i] /= lower[i * d + i];
        for (int64_t j = 0; j < i; j++) x[j] -= lower[i * d + j] * x[i];
    }
}

static size_t proximal_bytes(size_t d) { return (2 * d * d + 4 * d) * sizeof(double); }

static fedkeel_status prepare_proximal(fedkeel_proximal *s, double *block) {
    const int64_t d = s->features;
    double *gram = block, *lower = gram + d * d, *scratch = lower + d * d;
    memset(gram, 0, d * d * sizeof(double));
    for (const double *row = s->matrix; row < s->matrix + s->rows * d; row += d)
        for (int64_t i = 0; i < d; i++)
            for (int64_t j = 0; j <= i; j++) gram[i * d + j] += row[i] * row[j];
    TRY(guard_condition(s, gram, lower));
    REQUIRE(factorise(gram, 1, s->lam, lower, d), FEDKEEL_ILL_CONDITIONED);
    /* The two inverses take the place of the Gram matrix. */
    uint8_t *singles = (uint8_t *)gram, *halves = singles + d * d * sizeof(float);
    double half_lost = 0, single_lost = 0;
    for (int64_t i = 0; i < d; i++) {
        invert_column(lower, d, i, scratch);
        for (int64_t j = 0; j < d; j++) {
            const float single = scratch[j];
            const uint16_t half = to_half(scratch[j]);
            memcpy(singles + (i * d + j) * sizeof single, &single, sizeof single);
            memcpy(halves + (i * d + j) * sizeof half, &half, sizeof half);
            half_lost += (scratch[j] - from_half(half)) * (scratch[j] - from_half(half));
            single_lost += (scratch[j] - single) * (scratch[j] - single);
        }
    }
    s->half = (uint16_t *)halves, s->half_rounding = sqrt(half_lost);
    s->single = (float *)singles, s->single_rounding = sqrt(single_lost);
    s->scratch = scratch;
    return FEDKEEL_OK;
}

static double inverse_at(const fedkeel_proximal *s, int in_half, int64_t at) { return in_half ? from_half(s->half[at]) : s->single[at]; }

/* Solves in one precision, and returns the bound on the error, which is not finite after an overflow. */
static double attempt(const fedkeel_proximal *s, int in_half, const double *target, double *z) {
    const int64_t d = s->features;
    double *residual = z + d, *rounded = residual + d;
    for (int64_t j = 0; j < d; j++) rounded[j] = in_half ? from_half(to_half(target[j])) : (float)target[j];
    for (int64_t i = 0; i < d; i++) {
        /* Products of float16 are added up in float32, as NumPy does. */
        float narrow = 0;
        double wide = 0;
        if (in_half) for (int64_t j = 0; j < d; j++) narrow += from_half(s->half[i * d + j]) * (float)rounded[j];
        else for (int64_t j = 0; j < d; j++) wide += s->single[i * d + j] * rounded[j];
        z[i] = in_half ? from_half(to_half(narrow)) : (float)wide;
        residual[i] = target[i] - z[i];
    }
    for (const double *row = s->matrix; row < s->matrix + s->rows * d; row += d) {
        const double factor = s->lam * dot(row, z, d);
        for (int64_t j = 0; j < d; j++) residual[j] -= factor * row[j];
    }
    int is_exact = 1;
    for (int64_t j = 0; j < d; j++) is_exact &= residual[j] == 0;
    if (is_exact) return 0;
    const double norm = sqrt(dot(z, z, d));
    for (int64_t j = 0; j < d; j++) residual[j] /= norm;
    /* The error is the exact inverse times the residual. The residual alone could overstate it 10,000 times. */
    double squares = 0;
    for (int64_t i = 0; i < d; i++) {
        double error = 0;
        for (int64_t j = 0; j < d; j++) error += inverse_at(s, in_half, i * d + j) * residual[j];
        squares += error * error;
    }
    return sqrt(squares) + (in_half ? s->half_rounding : s->single_rounding) * sqrt(dot(residual, residual, d));
}

static fedkeel_status solve_proximal(const fedkeel_proximal *s, const double *v, const double *u, double tolerance,
                                     float *z, double *error, uint32_t *degraded) {
    const int64_t d = s->features;
    double *target = s->scratch, *point = target + d;
    memset(target, 0, d * sizeof(double));
    for (int64_t r = 0; r < s->rows; r++)
        for (int64_t j = 0; j < d; j++) target[j] += u[r] * s->matrix[r * d + j];
    for (int64_t j = 0; j < d; j++) target[j] = v[j] - s->lam * target[j];
    *error = attempt(s, 1, target, point);
    *degraded = !(*error <= tolerance) && s->single;
    if (*degraded) *error = attempt(s, 0, target, point);
    REQUIRE(*error <= tolerance, isfinite(*error) ? FEDKEEL_INACCURATE : FEDKEEL_OUT_OF_RANGE);
    for (int64_t j = 0; j < d; j++) z[j] = point[j];
    return FEDKEEL_OK;
}

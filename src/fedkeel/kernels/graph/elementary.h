/* What the generated loops include. The C library's functions would keep a loop from being vectorised, so the
 * common ones are here for floats, to within a few units of rounding. */

#pragma once

#include <stdint.h>
#include <tgmath.h>

#define INLINE static inline __attribute__((always_inline))

/* The loops are compiled without contraction, so that their bits do not depend on how threads cut them. */
#ifdef __FP_FAST_FMAF
#define FMA __builtin_fmaf
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

typedef union {
    float number;
    uint32_t bits;
} Float;

/* The compiler turns a chain of `?:` into branches, and then cannot vectorise it. */
INLINE float where_float(int condition, float chosen, float otherwise) {
    const uint32_t mask = -(uint32_t)condition;
    return (Float){.bits = ((Float){chosen}.bits & mask) | ((Float){otherwise}.bits & ~mask)}.number;
}

#define WHERE(c, a, b) _Generic((a) + (b), float: where_float(c, a, b), default: (c) ? (a) : (b))
/* As in PyTorch, NaN wins. */
#define MAXIMUM(a, b) WHERE(((a) > (b)) | ((a) != (a)), a, b)
#define MINIMUM(a, b) WHERE(((a) < (b)) | ((a) != (a)), a, b)
#define ABS(x) WHERE((x) <= 0, 0 - (x), x)

/* exp(x) is power (1 + rest), where the power is one of two. It takes x from -87 to 88. */
INLINE float exp_parts(float x, float *power) {
    const Float rounded = {FMA(x, 1.44269504f, 0x1.8p23f)};
    const float n = rounded.number - 0x1.8p23f, r = FMA(n, 2.12194440e-4f, FMA(n, -0.693359375f, x));
    *power = (Float){.bits = (rounded.bits + 127) << 23}.number;
    const float high = FMA(FMA(FMA(r, 1.0f / 5040, 1.0f / 720), r, 1.0f / 120), r, 1.0f / 24);
    return FMA(FMA(FMA(high, r, 1.0f / 6), r, 0.5f) * r, r, r);
}

INLINE float exp_float(float x) {
    /* Near both ends of the range the power alone is no normal float, though the result may be a float. */
    const float scale = where_float(x > 88, 2.71828183f, where_float(x < -87, 2.06115362e-9f, 1));
    const float reduced = x + where_float(x > 88, -1, where_float(x < -87, 20, 0));
    float power;
    const float rest = exp_parts(reduced, &power), result = FMA(rest, power, power) * scale;
    return where_float(x < -104, 0, where_float(x > 89, INFINITY, result));
}

INLINE float tanh_float(float x) {
    const float size = __builtin_fabsf(x);
    float power;
    const float rest = exp_parts(2 * size, &power), less_one = FMA(rest, power, power - 1);
    const float ratio = less_one / (less_one + 2);
    return __builtin_copysignf(where_float(size > 10, 1, ratio), x);
}

/* Formula 7.1.26 of Abramowitz and Stegun, which PyTorch's own vectorised erf is too. */
INLINE float erf_float(float x) {
    const float t = 1 / FMA(0.3275911f, __builtin_fabsf(x), 1);
    const float high = FMA(FMA(1.061405429f, t, -1.453152027f), t, 1.421413741f);
    return __builtin_copysignf(1 - FMA(FMA(high, t, -0.284496736f), t, 0.254829592f) * t * exp_float(-x * x), x);
}

#define EXP(x) _Generic((x), float: exp_float, default: (exp))(x)
#define TANH(x) _Generic((x), float: tanh_float, default: (tanh))(x)
#define ERF(x) _Generic((x), float: erf_float, default: (erf))(x)

INLINE int64_t checked(int64_t *fault, int64_t index, int64_t size) {
    if (0 <= index && index < size) return index;
    *fault = 1;
    return 0;
}

/* Begins the definition of the instruction NAME, as in runtime.c. Its body gets these parameters. */
#define JOINED(a, b) a##b
#define BODY_OF(name) JOINED(name, _body)
#define LOOP(parameters, arguments) \
    INLINE void BODY_OF(NAME) parameters; \
    void NAME(void *const *p, const int64_t *numbers, int64_t begin, int64_t end) { BODY_OF(NAME) arguments; } \
    INLINE void BODY_OF(NAME) parameters

/* IEEE 754 float16, without relying on a compiler's or a processor's support for it. */

#pragma once

#include <math.h>
#include <stdint.h>

#define HALF_OVERFLOW 65520 /* the least size that rounds to infinity */

typedef union {
    double value;
    uint64_t bits;
} Double;

static double power_of_two(int exponent) { return (Double){.bits = (uint64_t)(exponent + 1023) << 52}.value; }

/* To the nearest, and of two the even one. */
static uint16_t to_half(double value) {
    const Double given = {value};
    const uint16_t sign = given.bits >> 48 & 0x8000;
    if (!(fabs(value) < HALF_OVERFLOW)) return sign | (isnan(value) ? 0x7E00 : 0x7C00);
    const int own = (int)(given.bits >> 52 & 0x7FF) - 1023, exponent = own < -14 ? -14 : own;
    /* The last bit of this number is worth what the result's is, so the addition does the rounding. */
    const Double large = {power_of_two(exponent + 42)}, sum = {large.value + fabs(value)};
    return sign | (((exponent + 14) << 10) + (sum.bits - large.bits));
}

static float from_half(uint16_t half) {
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    float size = (exponent ? 1024 + fraction : 2 * fraction) * power_of_two(exponent - 25);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return half >> 15 ? -size : size;
}

/* A number that would overflow stays as it is. */
static float rounded_to_half(float value) { return fabsf(value) < HALF_OVERFLOW ? from_half(to_half(value)) : value; }

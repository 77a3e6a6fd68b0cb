/* The masks of kernels/dropout.py: NumPy's SFC64 generator, read as its 24-bit floats, low half first. */

#pragma once

#include "products.h"

TUNED static void drop(const uint64_t *state, float rate, Matrix outputs, int64_t batch, int64_t width) {
    uint64_t a = state[0], b = state[1], c = state[2], counter = state[3], bits = 0;
    const float factors[2] = {0, 1 / (1 - rate)};
    for (int64_t n = 0, drawn = 0; n < batch; n++)
        for (int64_t i = 0; i < width; i++, bits >>= 32) {
            if (drawn++ % 2 == 0) {
                bits = a + b + counter++;
                a = b ^ b >> 11, b = c + (c << 3), c = (c << 24 | c >> 40) + bits;
            }
            outputs.at[n * outputs.stride + i] *= factors[((uint32_t)bits >> 8) * 0x1p-24f >= rate];
        }
}

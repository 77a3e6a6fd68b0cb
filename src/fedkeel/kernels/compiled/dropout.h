/* The masks of kernels/dropout.py: NumPy's SFC64 generator, read as its 24-bit floats, low half first. */

#pragma once

#include "job.h"
#include "products.h"

/* Both passes multiply by the same mask, which is drawn afresh for each. */
TUNED static void drop(const Layer *layer, int64_t step_and_client, Matrix numbers, int64_t batch) {
    const uint64_t *state = layer->generators + 4 * step_and_client;
    const int64_t width = layer->outputs, together = layer->dropped_together;
    uint64_t a = state[0], b = state[1], c = state[2], counter = state[3], bits = 0;
    const float rate = layer->dropout, factors[2] = {0, 1 / (1 - rate)};
    for (int64_t n = 0, drawn = 0; n < batch; n++)
        for (int64_t i = 0; i < width; i += together, bits >>= 32) {
            if (drawn++ % 2 == 0) {
                bits = a + b + counter++;
                a = b ^ b >> 11, b = c + (c << 3), c = (c << 24 | c >> 40) + bits;
            }
            const float factor = factors[((uint32_t)bits >> 8) * 0x1p-24f >= rate];
            float *run = numbers.at + n * numbers.stride + i;
            if (together == 1) *run *= factor;
            else for (int64_t j = 0; j < together; j++) run[j] *= factor;
        }
}

/* The masks of kernels/dropout.py: NumPy's SFC64 generator, read as its 24-bit floats, low half first. */

#pragma once

#include "job.h"
#include "products.h"

typedef struct {
    uint64_t a, b, c, counter;
    uint64_t bits, drawn; /* what is left of the last word, and how many floats have been read */
} Masks;

TILE uint64_t next_word(Masks *m) {
    const uint64_t word = m->a + m->b + m->counter++;
    m->a = m->b ^ m->b >> 11, m->b = m->c + (m->c << 3), m->c = (m->c << 24 | m->c >> 40) + word;
    return word;
}

/* Returns the generator as these rows leave it, for any further rows of the same batch. */
TILE Masks drop_rows(const Layer *layer, Masks m, Matrix numbers, int64_t batch) {
    const int64_t width = layer->outputs, together = layer->dropped_together;
    const float rate = layer->dropout, factors[2] = {0, 1 / (1 - rate)};
    for (int64_t n = 0; n < batch; n++)
        for (int64_t i = 0; i < width; i += together, m.bits >>= 32) {
            if (m.drawn++ % 2 == 0) m.bits = next_word(&m);
            const float factor = factors[((uint32_t)m.bits >> 8) * 0x1p-24f >= rate];
            float *run = numbers.at + n * numbers.stride + i;
            if (together == 1) *run *= factor;
            else for (int64_t j = 0; j < together; j++) run[j] *= factor;
        }
    return m;
}

/* Both passes multiply by the same mask, which is drawn afresh for each. */
TUNED static void drop(const Layer *layer, int64_t step_and_client, Matrix numbers, int64_t batch) {
    const uint64_t *state = layer->generators + 4 * step_and_client;
    drop_rows(layer, (Masks){state[0], state[1], state[2], state[3], 0, 0}, numbers, batch);
}

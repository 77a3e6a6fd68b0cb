/* The masks of kernels/dropout.py: NumPy's SFC64 generator, seeded as its SeedSequence would from one 64-bit key,
 * and read as 24-bit floats, low half first. */

#pragma once

#include <math.h>
#include <stdint.h>

typedef struct {
    uint64_t a, b, c, counter;
} Generator;

static inline uint64_t next_bits(Generator *g) {
    const uint64_t bits = g->a + g->b + g->counter++;
    g->a = g->b ^ g->b >> 11, g->b = g->c + (g->c << 3), g->c = (g->c << 24 | g->c >> 40) + bits;
    return bits;
}

static uint32_t hashed(uint32_t word, uint32_t *state, uint32_t factor) {
    word ^= *state;
    word *= *state *= factor;
    return word ^ word >> 16;
}

static Generator seeded(uint64_t key) {
    uint32_t pool[4] = {key, key >> 32, 0, 0}, state = 0x43b0d7e5;
    for (int i = 0; i < 4; i++) pool[i] = hashed(pool[i], &state, 0x931e8875);
    for (int from = 0; from < 4; from++)
        for (int to = 0; to < 4; to++) {
            if (from == to) continue;
            const uint32_t mixed = 0xca01f9dd * pool[to] - 0x4973f715 * hashed(pool[from], &state, 0x931e8875);
            pool[to] = mixed ^ mixed >> 16;
        }
    uint64_t words[3] = {0};
    state = 0x8b51f9dd;
    for (int i = 0; i < 6; i++) words[i / 2] |= (uint64_t)hashed(pool[i % 4], &state, 0x58f38ded) << 32 * (i % 2);
    Generator g = {words[0], words[1], words[2], 1};
    for (int i = 0; i < 12; i++) next_bits(&g);
    return g;
}

/* As `streams.derive`. */
static uint64_t derived(uint64_t key, uint64_t part) {
    uint64_t z = key + (part + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}

/* The operands are the mask, the step's key and the rate. The numbers are its size and which of the step's it is. */
void mask(void *const *p, const int64_t *numbers, int64_t begin, int64_t end) {
    enum { AT_ONCE = 256 };
    const double rate = *(double *)p[2];
    const REAL scale = rate < 1 ? 1 / (REAL)(1 - rate) : 0;
    const int32_t least = ceil((float)rate * 0x1p24);
    Generator g = seeded(derived(*(uint64_t *)p[1], numbers[1]));
    for (int64_t first = 0; first < numbers[0]; first += AT_ONCE) {
        const int64_t count = numbers[0] - first < AT_ONCE ? numbers[0] - first : AT_ONCE;
        REAL *out = (REAL *)p[0] + first;
        union {
            uint64_t wide[AT_ONCE / 2];
            uint32_t halves[AT_ONCE]; /* on a big-endian processor the trial fails, and the kernel is not used */
        } bits;
        for (int64_t i = 0; 2 * i < count; i++) bits.wide[i] = next_bits(&g);
        for (int64_t i = 0; i < count; i++) out[i] = (int32_t)(bits.halves[i] >> 8) >= least ? scale : 0;
    }
}

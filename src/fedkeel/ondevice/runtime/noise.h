/* Gaussian noise from the key stream of ChaCha20, as in RFC 8439. */

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

static uint32_t rotated(uint32_t word, int by) { return word << by | word >> (32 - by); }

static void quarter_round(uint32_t *x, int a, int b, int c, int d) {
    x[a] += x[b], x[d] = rotated(x[d] ^ x[a], 16);
    x[c] += x[d], x[b] = rotated(x[b] ^ x[c], 12);
    x[a] += x[b], x[d] = rotated(x[d] ^ x[a], 8);
    x[c] += x[d], x[b] = rotated(x[b] ^ x[c], 7);
}

/* A key of 32 bytes and a nonce of 12 give 64. */
static void chacha20_block(const void *key, uint32_t counter, const void *nonce, void *out) {
    uint32_t start[16] = {0x61707865, 0x3320646E, 0x79622D32, 0x6B206574, [12] = counter}, x[16];
    memcpy(start + 4, key, 32);
    memcpy(start + 13, nonce, 12);
    memcpy(x, start, sizeof x);
    for (int twice = 0; twice < 10; twice++) {
        for (int i = 0; i < 4; i++) quarter_round(x, i, 4 + i, 8 + i, 12 + i);
        for (int i = 0; i < 4; i++) quarter_round(x, i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4);
    }
    for (int i = 0; i < 16; i++) x[i] += start[i];
    memcpy(out, x, sizeof x);
}

/* Inside (0, 1). */
static double uniform(uint64_t word) { return ((word >> 12) + 0.5) * 0x1p-52; }

/* By Box and Muller's method. Each sum is made in double and rounded once. */
static void add_noise(float *values, int64_t count, double deviation, const void *key, const void *nonce) {
    uint64_t words[8];
    for (int64_t i = 0; i < count; i += 2) {
        if (i % 8 == 0) chacha20_block(key, i / 8, nonce, words);
        const double radius = deviation * sqrt(-2 * log(uniform(words[i % 8])));
        const double angle = 6.283185307179586 * uniform(words[i % 8 + 1]);
        values[i] += radius * cos(angle);
        if (i + 1 < count) values[i + 1] += radius * sin(angle);
    }
}

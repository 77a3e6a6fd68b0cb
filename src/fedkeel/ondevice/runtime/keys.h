/* The simulation's keyed randomness, from core/streams.py: which rows make each batch, and what dropout drops. */

#pragma once

#include "dropout.h"

#define BATCH_PURPOSE 0x1417EDC0D0051D0Eu   /* streams.text_key("batch") */
#define DROPOUT_PURPOSE 0x974319F7FE13F12Au /* streams.text_key("dropout") */
#define ROW_BITS 28                         /* below a row's rank in the shuffle, they hold its number */
#define WINDOW 1024

static uint64_t derive(uint64_t key, uint64_t part) {
    uint64_t z = key + (part + 1) * 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

static uint32_t hashed(uint32_t word, uint32_t *constant, uint32_t factor) {
    word ^= *constant;
    *constant *= factor;
    word *= *constant;
    return word ^ word >> 16;
}

/* The state of numpy.random.SFC64(key), which goes through a SeedSequence. */
static Masks masks_from(uint64_t key) {
    uint32_t words[4] = {(uint32_t)key, key >> 32, 0, 0}, constant = 0x43B0D7E5;
    for (int i = 0; i < 4; i++) words[i] = hashed(words[i], &constant, 0x931E8875);
    for (int from = 0; from < 4; from++)
        for (int to = 0; to < 4; to++) {
            if (from == to) continue;
            words[to] = 0xCA01F9DDu * words[to] - 0x4973F715u * hashed(words[from], &constant, 0x931E8875);
            words[to] ^= words[to] >> 16;
        }
    uint64_t seeds[3] = {0};
    constant = 0x8B51F9DD;
    for (int i = 0; i < 6; i++) seeds[i / 2] |= (uint64_t)hashed(words[i % 4], &constant, 0x58F38DED) << 32 * (i % 2);
    Masks masks = {seeds[0], seeds[1], seeds[2], 1, 0, 0};
    for (int i = 0; i < 12; i++) next_word(&masks);
    return masks;
}

/* An epoch is the rows in the order of their hashes. Only a window of that order is held, so that the memory does not
 * grow with the rows. */
typedef struct {
    uint64_t key, *window;
    int64_t rows, taken; /* in this epoch */
} Shuffle;

/* Puts `rank` in place of the largest of a heap. */
static void sift_down(uint64_t *heap, int64_t size, uint64_t rank) {
    int64_t at = 0;
    for (int64_t child = 1; child < size; at = child, child = 2 * at + 1) {
        if (child + 1 < size && heap[child + 1] > heap[child]) child++;
        if (heap[child] <= rank) break;
        heap[at] = heap[child];
    }
    heap[at] = rank;
}

static void fill_window(Shuffle *shuffle) {
    uint64_t *heap = shuffle->window;
    const uint64_t lowest = shuffle->taken ? heap[WINDOW - 1] + 1 : 0;
    const int64_t size = least(WINDOW, shuffle->rows - shuffle->taken);
    for (int64_t i = 0; i < size; i++) heap[i] = UINT64_MAX;
    for (int64_t row = 0; row < shuffle->rows; row++) {
        const uint64_t rank = derive(shuffle->key, row) >> ROW_BITS << ROW_BITS | row;
        if (rank >= lowest && rank < heap[0]) sift_down(heap, size, rank);
    }
    for (int64_t last = size - 1; last > 0; last--) {
        const uint64_t largest = heap[0];
        sift_down(heap, last, heap[last]);
        heap[last] = largest;
    }
}

static int64_t next_row(Shuffle *shuffle) {
    if (shuffle->taken % WINDOW == 0) fill_window(shuffle);
    return shuffle->window[shuffle->taken++ % WINDOW] & ((1 << ROW_BITS) - 1);
}

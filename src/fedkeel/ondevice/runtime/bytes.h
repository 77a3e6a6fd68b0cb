/* The envelope that all four kinds of message share, and reading numbers from bytes of any alignment. */

#pragma once

#include <string.h>

#include "fedkeel.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The format is little-endian, and is copied as it is."
#endif

#define REQUIRE(condition, failure) do { if (!(condition)) return failure; } while (0)
#define TRY(call) do { const fedkeel_status status_ = (call); if (status_) return status_; } while (0)

typedef struct {
    char magic[4];
    uint32_t version, size;
    uint32_t checksum; /* of all that follows */
} Envelope;

/* The CRC-32 of zlib and PNG. */
static uint32_t checksum_of(const uint8_t *bytes, size_t size) {
    uint32_t table[256], crc = ~0u;
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320u : 0);
    }
    for (size_t i = 0; i < size; i++) crc = crc >> 8 ^ table[(crc ^ bytes[i]) & 255];
    return ~crc;
}

/* Checks a message, and copies out its `head`, which begins with the envelope. */
static fedkeel_status open_message(const uint8_t *bytes, size_t size, const char *magic, void *head, size_t head_size,
                                   fedkeel_status damaged) {
    Envelope envelope;
    REQUIRE(bytes && size >= sizeof envelope, damaged);
    memcpy(&envelope, bytes, sizeof envelope);
    REQUIRE(!memcmp(envelope.magic, magic, sizeof envelope.magic), damaged);
    REQUIRE(envelope.version == FEDKEEL_FORMAT, FEDKEEL_OTHER_VERSION);
    REQUIRE(envelope.size == size && size >= head_size, damaged);
    REQUIRE(envelope.checksum == checksum_of(bytes + sizeof envelope, size - sizeof envelope), damaged);
    memcpy(head, bytes, head_size);
    return FEDKEEL_OK;
}

static void seal(uint8_t *bytes, size_t size, const char *magic) {
    Envelope envelope = {{0}, FEDKEEL_FORMAT, size, checksum_of(bytes + sizeof envelope, size - sizeof envelope)};
    memcpy(envelope.magic, magic, sizeof envelope.magic);
    memcpy(bytes, &envelope, sizeof envelope);
}

static float float_at(const uint8_t *bytes, int64_t index) {
    float value;
    memcpy(&value, bytes + index * sizeof value, sizeof value);
    return value;
}

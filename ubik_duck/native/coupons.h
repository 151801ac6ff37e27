/* What DataSketches' HyperLogLog makes of an integer. Its Python binding takes one a call, and holds the GIL. */
#pragma once

#include <stdint.h>
#include <string.h>

#define MOST_COUPONS 1536 /* a sketch with lg_k 14 keeps so many as they are, and then turns to registers */
#define COUPON_SLOTS 4096

static inline uint64_t avalanche(uint64_t bits) {
    bits = (bits ^ bits >> 33) * 0xFF51AFD7ED558CCD;
    bits = (bits ^ bits >> 33) * 0xC4CEB9FE1A85EC53;
    return bits ^ bits >> 33;
}

/* The halves of the 128-bit MurmurHash3, with the seed 9001, give 26 bits of address and a rank above them. */
static inline uint32_t coupon_of(uint64_t value) {
    value *= 0x87C37B91114253D5;
    value = (value << 31 | value >> 33) * 0x4CF5AD432745937F;
    uint64_t high = 9001 ^ sizeof value, low = (high ^ value) + high;
    high = avalanche(high + low);
    low = avalanche(low) + high;
    high += low;
    return (uint32_t)(__builtin_clzll(high | 2) + 1) << 26 | (uint32_t)(low & 0x3FFFFFF);
}

/* Write the distinct coupons of the values from `*next` on, up to MOST_COUPONS, and return how many they are. */
static size_t distinct_coupons(const unsigned char *values, size_t count, size_t *next, uint32_t *coupons) {
    uint32_t seen[COUPON_SLOTS] = {0};
    size_t found = 0;
    for (; *next < count && found < MOST_COUPONS; ++*next) {
        uint64_t value;
        memcpy(&value, values + *next * sizeof value, sizeof value);
        uint32_t coupon = coupon_of(value), slot = coupon % COUPON_SLOTS;
        while (seen[slot] && seen[slot] != coupon) slot = (slot + 1) % COUPON_SLOTS;
        if (!seen[slot]) coupons[found++] = seen[slot] = coupon;
    }
    return found;
}

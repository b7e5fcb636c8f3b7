// kernels/rounding.h on a thread's pack.
#pragma once

#include "kernels/cuda/packs.cuh"
#include "kernels/rounding.h"

struct Counters {
    uint32_t values[PACK];
};

// It counts its way through the runs, since division is slow.
DEVICE Counters counters_from(int64_t at, const rounding_keys &keys) {
    Counters counters;
    uint32_t counter = rounding_counter(&keys, at);
    int64_t left = left_in_run(&keys, at);
    UNROLL
    for (uint32_t &value : counters.values) {
        value = counter++;
        if (--left == 0) {
            counter += uint32_t(keys.gap);
            left = keys.run;
        }
    }
    return counters;
}

// Not by way of floats, which would change the bits of a remainder that looks like NaN.
DEVICE void store_halves(bf16 *to, int64_t left, const uint16_t (&halves)[PACK]) {
    if (left >= PACK && is_wide_address(to)) {
        auto word = [&](int i) { return halves[2 * i] | uint32_t(halves[2 * i + 1]) << 16; };
        __stwb(reinterpret_cast<uint4 *>(to), uint4{word(0), word(1), word(2), word(3)});
        return;
    }
    UNROLL
    for (int i = 0; i < PACK; i++) {
        if (i < left)
            to[i].bits = halves[i];
    }
}

// f32 weights, as their two parts. Only storing can do without remainders.
struct Masters {
    bf16 *weights, *remainders;

    DEVICE void read(float (&values)[PACK], int64_t at, int64_t left, const Counters &counters) const {
        Pack<bf16> high = load(weights + at, left), low = load(remainders + at, left);
        UNROLL
        for (int i = 0; i < PACK; i++) {
            int shift = i % 2 * 16;
            values[i] = joined_master(uint16_t(high.words[i / 2] >> shift), uint16_t(low.words[i / 2] >> shift),
                                      counters.values[i]);
        }
    }

    DEVICE void write(int64_t at, int64_t left, const float (&values)[PACK], const Counters &counters) const {
        uint16_t high[PACK], low[PACK];
        UNROLL
        for (int i = 0; i < PACK; i++) {
            master_parts parts = split_master(values[i], counters.values[i]);
            high[i] = parts.weight;
            low[i] = parts.remainder;
        }
        store_halves(weights + at, left, high);
        if (remainders)
            store_halves(remainders + at, left, low);
    }
};

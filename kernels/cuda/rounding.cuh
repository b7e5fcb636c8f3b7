// kernels/rounding.h on a thread's pack.
#pragma once

#include "kernels/cuda/packs.cuh"
#include "kernels/rounding.h"

// Leaves values that a store as bf16 does not change. It counts its way through the runs, since division is slow.
DEVICE void round_pack(float (&values)[PACK], int64_t at, const rounding_keys &keys) {
    uint32_t counter = rounding_counter(&keys, at);
    int64_t left = left_in_run(&keys, at);
    UNROLL
    for (int i = 0; i < PACK; i++) {
        values[i] = round_stochastically(values[i], counter++);
        if (--left == 0) {
            counter += uint32_t(keys.gap);
            left = keys.run;
        }
    }
}

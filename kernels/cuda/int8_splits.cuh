// Split-K without a launch of its own. Each warp leaves its sums in memory, and of the warps that share a part of the
// result, the last to arrive reads them all. None waits for another, so blocks may run in any order.
#pragma once

#include "kernels/cuda/int8_epilogue.cuh"

// The sums of this warp's part, 16 M rows of 64 columns, in all the splits. Neighbouring blocks share a tile.
template <int M> struct SplitSums {
    static constexpr int PIECES = M * MMA_ACROSS;
    static constexpr size_t BYTES = PIECES * WARP * sizeof(int4); // of one split
    int count;
    int *arrivals;
    int4 *saved; // [splits][pieces][lanes], from this lane on

    DEVICE explicit SplitSums(const Splits &splits) : count(splits.count) {
        const int64_t part = int64_t(blockIdx.x / count) * (blockDim.x / WARP) + warp();
        arrivals = splits.arrivals + part;
        saved = splits.sums + part * count * PIECES * WARP + lane();
    }

    DEVICE bool is_last_to_save(const int (&sums)[M][MMA_ACROSS][4]) const {
        int4 *own = saved + blockIdx.x % count * PIECES * WARP;
        UNROLL
        for (int piece = 0; piece < PIECES; piece++) {
            const int *four = sums[piece / MMA_ACROSS][piece % MMA_ACROSS];
            own[piece * WARP] = {four[0], four[1], four[2], four[3]};
        }
        __threadfence();
        __syncwarp(); // all lanes' sums are out before one lane says so
        const bool is_last = __any_sync(ALL_LANES, lane() == 0 && atomicAdd(arrivals, 1) == count - 1);
        __threadfence();
        __syncwarp(); // and none reads before that lane has heard
        return is_last;
    }

    // Calls visit(m, n, i, sum), for each sum in order of split. The loads pass by L1, which other SMs' stores do not
    // reach.
    template <class Visit> DEVICE void each_saved(Visit visit) const {
        constexpr int AT_ONCE = 16; // more loads than this would spill
        UNROLL
        for (int first = 0; first < PIECES; first += AT_ONCE) {
#pragma unroll 1
            for (int split = 0; split < count; split++) {
                UNROLL
                for (int piece = first; piece < first + AT_ONCE; piece++) {
                    const int4 four = __ldcg(saved + int64_t(split) * PIECES * WARP + piece * WARP);
                    const int m = piece / MMA_ACROSS, n = piece % MMA_ACROSS;
                    visit(m, n, 0, four.x);
                    visit(m, n, 1, four.y);
                    visit(m, n, 2, four.z);
                    visit(m, n, 3, four.w);
                }
            }
        }
    }
};

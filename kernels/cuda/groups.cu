// Sorts a mixture's picks by expert.
#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/groups.cuh"

namespace {

struct Sort {
    Groups groups;
    const int32_t *experts;
    int count, picks, picks_per_row;
    Reporter reporter;
};

// A counting sort with a block for each expert, and one more for stray picks. Each warp has a stretch of the picks.
__global__ void __launch_bounds__(MAX_THREADS) sort_picks(const __grid_constant__ Sort p) {
    const int own = blockIdx.x, stretch = int(ceil_div(p.picks, blockDim.x)) * WARP;
    const int first = warp() * stretch, end = min(p.picks, first + stretch);
    auto group_of = [&](int pick) { return p.reporter.accepts(p.experts[pick], p.count) ? p.experts[pick] : p.count; };
    int lower = 0, equal = 0;
    for (int pick = first + lane(); pick < end; pick += WARP) {
        int group = group_of(pick);
        lower += group < own;
        equal += group == own;
    }
    int *equal_by_warp = shared_memory<int>() + FOLD_BYTES / sizeof(int);
    equal = warp_fold(equal, Add());
    if (lane() == 0)
        equal_by_warp[warp()] = equal;
    int place = block_fold(lower, Add()); // which is also the barrier, unless there is no other warp
    if (threadIdx.x == 0)
        p.groups.starts[own] = place;
    for (int other = 0; other < warp(); other++)
        place += equal_by_warp[other];
    for (int pick = first + lane(); pick - lane() < end; pick += WARP) {
        bool is_own = pick < end && group_of(pick) == own;
        unsigned lanes = __ballot_sync(ALL_LANES, is_own);
        if (is_own) {
            int at = place + __popc(lanes & ((1u << lane()) - 1));
            p.groups.picks[at] = pick;
            p.groups.rows[at] = pick / p.picks_per_row;
        }
        place += __popc(lanes);
    }
}

} // namespace

const char *sort_by_expert(rille_context *context, int slot, tensor x, tensor experts, int64_t count, void *memory,
                           Groups &groups) {
    int64_t picks = experts->count;
    auto *starts = static_cast<int32_t *>(memory);
    groups = {starts, starts + count + 1, starts + count + 1 + picks};
    Sort p = {groups, elements<int32_t>(experts), int(count), int(picks), int(picks / x->shape[0]), {context, slot}};
    return launch(context, sort_picks, {count + 1, threads_for_row(picks, 4), 2 * FOLD_BYTES}, p);
}

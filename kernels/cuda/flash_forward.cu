// Flash attention (Dao 2023), for training and prefill. Keys are tiled by their position in the sequence, and masked
// ones add exact zeros, so a query has the same bits in any tile of either size, and in flash_decode.cu.
#include "kernels/cuda/flash_softmax.cuh"

namespace {

template <int M, int D> struct Shared {
    Tile<64 * M, D> q;
    KeyStream<D> k, v;
    // Registers are short, so what is seldom needed waits here.
    QueryTile<64 * M> own;
    int visible[64 * M]; // how many keys each row sees, or would without a window
    // The softmax's state, for each row that a thread has a part in.
    float largest[2 * M][FLASH_THREADS], total[2 * M][FLASH_THREADS];
};

template <int M, int D>
__global__ void __launch_bounds__(FLASH_THREADS) flash_attend(const __grid_constant__ Attention p) {
    constexpr int N = KEY_STEP<D> / 8;
    p.report_flaws();
    const QueryTile<64 * M> own(p, blockIdx.x);
    if (own.rows == 0)
        return;
    Shared<M, D> &shared = *shared_memory<Shared<M, D>>();
    fetch_rows(shared.q, [&](int row) { return own.template of<bf16>(p, p.q, row); });

    if (threadIdx.x == 0)
        shared.own = own;
    if (threadIdx.x < 64 * M)
        shared.visible[threadIdx.x] = own.visible_keys(p, threadIdx.x);

    const int first_row = warp() * M * 16;
    float out[M][D / 8][4] = {};
    for (int half = 0; half < 2 * M; half++) {
        shared.largest[half][threadIdx.x] = NO_SCORE;
        shared.total[half][threadIdx.x] = 0;
    }

    auto mask = [&](int first_key, float(&scores)[M][N][4]) {
        UNROLL
        for (int half = 0; half < 2 * M; half++)
            mask_row(p, scores[half / 2], half % 2, shared.visible[first_row + 8 * half + sum_row(0)] - first_key);
    };
    auto add_values = [&](int first_key, float(&scores)[M][N][4]) {
        if (first_key + 8 * N > shared.visible[first_row] ||
            first_key < shared.visible[first_row + 16 * M - 1] - p.window)
            mask(first_key, scores);
        UNROLL
        for (int half = 0; half < 2 * M; half++) {
            softmax_step(p, scores[half / 2], out[half / 2], half % 2, shared.largest[half][threadIdx.x],
                         shared.total[half][threadIdx.x]);
        }
        add_weighted_rows(out, scores, shared.v.tile);
    };
    each_key_tile(p, own, shared.q, p.k, shared.k, p.v, shared.v, add_values);
    if (first_row >= shared.own.rows)
        return;

    UNROLL
    for (int half = 0; half < 2 * M; half++) {
        const int row = first_row + 8 * half + sum_row(0);
        const float lse =
            finish_row(out[half / 2], half % 2, shared.largest[half][threadIdx.x], shared.total[half][threadIdx.x]);
        if (row < shared.own.rows && sum_column(0) == 0)
            p.lse[shared.own.statistic(p, row)] = lse;
    }
    write_rows(p, shared.own, p.out, shared.q, out);
}

template <int M, int D> const char *launch_tiles(rille_context *context, const Attention &p) {
    return launch(context, flash_attend<M, D>, {query_tiles(p, 64 * M), FLASH_THREADS, sizeof(Shared<M, D>)}, p);
}

} // namespace

const char *flash_forward(rille_context *context, const Attention &p) {
    // Tall tiles read each key half as often.
    bool is_tall =
        takes_large_tiles(context, p.segments.queries * p.group >= 128 * p.segments.count, query_tiles(p, 128));
    return with_head_dim(p, [&](auto width) {
        constexpr int D = width.value, TALLEST = D > 128 ? 1 : 2; // whose sums fit into the registers
        return is_tall ? launch_tiles<TALLEST, D>(context, p) : launch_tiles<1, D>(context, p);
    });
}

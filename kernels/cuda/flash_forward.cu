// Flash attention (Dao 2023), for training, prefill and paged decode alike. Keys are tiled by their position in the
// sequence, and masked ones add exact zeros, so a query has the same bits in any tile of either size.
#include <cfloat>

#include "kernels/cuda/flash.cuh"

namespace {

template <int M, int D> struct Shared {
    Tile<64 * M, D> q;
    KeyStream<D> k, v;
    // Registers are short, so what is seldom needed waits here.
    QueryTile<64 * M> own;
    int visible[64 * M]; // how many keys each row sees, or would without a window
    // Of each thread's part in a row so far: the row's largest scaled score, and the part's weights relative to that.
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

    // A lane has a part in two rows of each 16. Scores are in units of log 2 once they are scaled.
    const float scale = p.scale * LOG2_E;
    const int first_row = warp() * M * 16;
    float out[M][D / 8][4] = {};
    for (int half = 0; half < 2 * M; half++) {
        shared.largest[half][threadIdx.x] = -FLT_MAX; // finite, as a row's window may start in a later step
        shared.total[half][threadIdx.x] = 0;
    }

    auto mask = [&](int first_key, float(&scores)[M][N][4]) {
        UNROLL
        for (int half = 0; half < 2 * M; half++) {
            int last = shared.visible[first_row + 8 * half + sum_row(0)] - 1 - first_key - sum_column(0);
            UNROLL
            for (int column = 0; column < 2 * N; column++) {
                if (!p.is_in_window(last - (column / 2 * 8 + column % 2)))
                    scores[half / 2][column / 2][half % 2 * 2 + column % 2] = -INFINITY;
            }
        }
    };
    auto add_values = [&](int first_key, float(&scores)[M][N][4]) {
        if (first_key + 8 * N > shared.visible[first_row] ||
            first_key < shared.visible[first_row + 16 * M - 1] - p.window)
            mask(first_key, scores);
        UNROLL
        for (int half = 0; half < 2 * M; half++) {
            const int m = half / 2, h = half % 2;
            float &largest = shared.largest[half][threadIdx.x], &total = shared.total[half][threadIdx.x];
            float peak = -INFINITY, sum = 0;
            UNROLL
            for (int n = 0; n < N; n++)
                peak = fmaxf(peak, fmaxf(scores[m][n][2 * h], scores[m][n][2 * h + 1]));
            peak = fmaxf(largest, warp_fold<4>(peak, Larger()) * scale);
            const float factor = fast_exp2(largest - peak);
            UNROLL
            for (int column = 0; column < 2 * N; column++) {
                float &score = scores[m][column / 2][2 * h + column % 2];
                score = fast_exp2(fmaf(score, scale, -peak));
                sum += score;
            }
            UNROLL
            for (int column = 0; column < D / 4; column++)
                out[m][column / 2][2 * h + column % 2] *= factor;
            total = fmaf(total, factor, sum);
            largest = peak;
        }
        add_weighted_rows(out, scores, shared.v.tile);
    };
    each_key_tile(p, own, shared.q, p.k, shared.k, p.v, shared.v, add_values);
    if (first_row >= shared.own.rows)
        return;

    UNROLL
    for (int half = 0; half < 2 * M; half++) {
        const int m = half / 2, h = half % 2, row = first_row + 8 * half + sum_row(0);
        const float sum = warp_fold<4>(shared.total[half][threadIdx.x], Add()), share = 1 / sum;
        UNROLL
        for (int column = 0; column < D / 4; column++)
            out[m][column / 2][2 * h + column % 2] *= share;
        if (row < shared.own.rows && sum_column(0) == 0)
            p.lse[shared.own.statistic(p, row)] = fmaf(shared.largest[half][threadIdx.x], LN_2, logf(sum));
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

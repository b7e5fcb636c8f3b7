// Products with an int8 weight, on integer tensor cores. They are batch-invariant: forward's sums are exact, so their
// order is free, and backward adds its blocks in order of depth in either size of tile.
#include "kernels/cuda/int8_splits.cuh"
#include "kernels/cuda/int8_stage.cuh"

namespace {

// A block has two rows of warps, each of which makes 16 M rows of 64 columns.
template <int M_, int WARPS_ACROSS_, int STAGES_, int BLOCKS_PER_SM_> struct TilingOf {
    static constexpr int M = M_, WARPS_ACROSS = WARPS_ACROSS_, STAGES = STAGES_, BLOCKS_PER_SM = BLOCKS_PER_SM_;
    static constexpr int WARPS = 2 * WARPS_ACROSS, THREADS = WARPS * WARP;
    static constexpr int ROWS = 2 * 16 * M, COLUMNS = WARPS_ACROSS * INT8_BLOCK;

    // The warp's first row in the tile, and the number of its 64 columns.
    DEVICE static int down() {
        return warp() / WARPS_ACROSS * 16 * M;
    }
    DEVICE static int across() {
        return warp() % WARPS_ACROSS;
    }
};

using SmallTiles = TilingOf<2, 2, 4, 2>; // 64 × 128, for decoding
using LargeTiles = TilingOf<4, 4, 3, 1>; // 128 × 256

// Tiles go down a band this high before they go across, so that those that run together share both operands in L2.
constexpr int BAND = 16;

// A sum of this many steps stays within 2^16 · 2^7 · 2^7. A greater depth is cut into the fewest splits that are no
// longer, whatever the rows and the tiles, and those are added as floats.
constexpr int MOST_STEPS = (1 << 16) / INT8_BLOCK;

// Other splits are for speed, and must be worth their merging.
constexpr int FEWEST_STEPS = 16, MOST_SPLITS = 8;

template <class Tiling> DEVICE Region region_of(const Int8Product &p, int tile) {
    const int top = tile / p.tiles_across / BAND * BAND, height = min(BAND, p.tiles_down - top);
    const int in_band = tile - top * p.tiles_across, down = top + in_band % height;
    const int64_t column = int64_t(in_band / height) * Tiling::COLUMNS;
    if (!p.experts)
        return {0, down * Tiling::ROWS, int(p.out.count), column};
    const int expert = p.groups.expert_of(down, int(p.matrices), Tiling::ROWS);
    const int first = p.groups.starts[expert] + (down - p.groups.first_tile(expert, Tiling::ROWS)) * Tiling::ROWS;
    return {expert, first, p.groups.starts[expert + 1], column};
}

// Adds the block's split of the depth to `sums`. Says where the warp's part lies, and whether it has any.
template <class Tiling, bool BACKWARD, class Sums>
DEVICE bool sum_split(const Int8Product &p, Sums &sums, Region &own) {
    constexpr int STAGES = Tiling::STAGES;
    const Region tile = region_of<Tiling>(p, blockIdx.x / p.splits.count);
    if (tile.first >= tile.end)
        return false;
    own = {tile.expert, tile.first + Tiling::down(), tile.end, tile.column + Tiling::across() * INT8_BLOCK};
    const bool has_part = own.first < own.end && own.column < p.out.width;
    const int length = int(ceil_div(p.steps, p.splits.count)), first = blockIdx.x % p.splits.count * length;
    const int steps = min(length, p.steps - first);
    auto *stages = shared_memory<Int8Stage<Tiling, BACKWARD>>();
    Fetcher<Tiling, BACKWARD> fetcher(p, tile, first);
    auto fetch = [&](int step, int stage) {
        if (step < steps)
            fetcher.fetch_next(stages[stage]);
        commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++)
        fetch(step, step);
    int stage = 0, last_stage = STAGES - 1;
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads(); // this step's stage is whole, and the last step's is free
        fetch(step + STAGES - 1, last_stage);
        if (has_part)
            stages[stage].add_product(sums, own.end - own.first);
        last_stage = stage;
        stage = stage + 1 < STAGES ? stage + 1 : 0;
    }
    return has_part;
}

template <class Tiling>
__global__ void __launch_bounds__(Tiling::THREADS, Tiling::BLOCKS_PER_SM)
    multiply_int8(const __grid_constant__ Int8Product p) {
    int sums[Tiling::M][MMA_ACROSS][4] = {};
    Region own;
    if (!sum_split<Tiling, false>(p, sums, own))
        return;
    const SplitSums<Tiling::M> splits(p.splits);
    if (p.splits.count > 1 && !splits.is_last_to_save(sums))
        return;
    Results<Tiling::M> results = {};
    if (p.steps > MOST_STEPS) {
        splits.each_saved([&](int m, int n, int i, int sum) { results.at(m, n, i) += float(sum); });
    } else {
        if (p.splits.count > 1) {
            each_sum<Tiling::M, MMA_ACROSS>([&](int m, int n, int i) { sums[m][n][i] = 0; });
            splits.each_saved([&](int m, int n, int i, int sum) { sums[m][n][i] += sum; });
        }
        each_sum<Tiling::M, MMA_ACROSS>([&](int m, int n, int i) { results.at(m, n, i) = float(sums[m][n][i]); });
    }
    results.apply_scales(p, own);
    results.finish(p, own);
}

template <class Tiling>
__global__ void __launch_bounds__(Tiling::THREADS, Tiling::BLOCKS_PER_SM)
    multiply_int8_backward(const __grid_constant__ Int8Product p) {
    Results<Tiling::M> results = {};
    Region own;
    if (!sum_split<Tiling, true>(p, results, own))
        return;
    results.rotate();
    results.finish(p, own);
}

// Backward's sums are floats, whose order must not depend on the number of rows.
int64_t most_useful_splits(const Int8Product &p, bool is_backward) {
    return is_backward ? 1 : max_i64(1, min_i64(MOST_SPLITS, p.steps / FEWEST_STEPS));
}

// Notes how the tiles lie, and counts them.
template <class Tiling> int64_t lay_tiles(Int8Product &p) {
    int64_t rows = p.out.count;
    p.tiles_down = int(p.experts ? Groups::most_tiles(rows, p.matrices, Tiling::ROWS) : ceil_div(rows, Tiling::ROWS));
    p.tiles_across = int(ceil_div(p.out.width, Tiling::COLUMNS));
    return int64_t(p.tiles_down) * p.tiles_across;
}

template <class Tiling> int count_splits(const rille_context *context, const Int8Product &p, int64_t tiles) {
    if (p.steps > MOST_STEPS)
        return int(ceil_div(p.steps, MOST_STEPS));
    int64_t that_fit = device_of(context)->multiprocessors * Tiling::BLOCKS_PER_SM / max_i64(1, tiles);
    return int(max_i64(1, min_i64(that_fit, most_useful_splits(p, false))));
}

template <class Tiling> const char *multiply(rille_context *context, const int8_matmul_args *args, Int8Product p) {
    const int64_t tiles = lay_tiles<Tiling>(p);
    p.splits.count = args->backward ? 1 : count_splits<Tiling>(context, p, tiles);
    p.splits.warps = p.splits.count > 1 ? tiles * Tiling::WARPS : 0;

    // Where each part of the workspace starts. Those that need the widest alignment come first.
    const size_t lora_at = p.splits.warps * p.splits.count * SplitSums<Tiling::M>::BYTES;
    const size_t quantized_at = lora_at + p.lora.packed_bytes();
    const size_t arrivals_at = quantized_at + p.steps * p.blocks_per_step() * sizeof(QuantizedBlock);
    const size_t groups_at = arrivals_at + p.splits.warps * sizeof(int);
    const size_t bytes = groups_at + (p.experts ? Groups::bytes(p.out.count, p.matrices) : 0);
    auto *memory = static_cast<char *>(context->workspace(context, bytes));
    if (!memory)
        return NO_WORKSPACE;
    p.splits.sums = reinterpret_cast<int4 *>(memory);
    p.lora.packed.data = memory + lora_at;
    p.quantized = reinterpret_cast<QuantizedBlock *>(memory + quantized_at);
    p.splits.arrivals = reinterpret_cast<int *>(memory + arrivals_at);

    if (p.experts)
        TRY(sort_by_expert(context, SLOT_int8_matmul, args->x, args->experts, p.matrices, memory + groups_at,
                           p.groups));
    TRY(quantize_activations(context, p, args->backward));
    const size_t stage_bytes = args->backward ? sizeof(Int8Stage<Tiling, true>) : sizeof(Int8Stage<Tiling, false>);
    Geometry geometry = {tiles * p.splits.count, Tiling::THREADS, Tiling::STAGES * stage_bytes};
    return launch(context, args->backward ? multiply_int8_backward<Tiling> : multiply_int8<Tiling>, geometry, p);
}

} // namespace

CUDA_BODY(int8_matmul) {
    if (args->out->count == 0)
        return nullptr;
    const int64_t *shape = args->codes->shape;
    Int8Product p = {args->out,
                     args->x,
                     args->addend,
                     Lora(args),
                     elements<uint8_t>(args->codes),
                     elements<float>(args->scales),
                     shape[0],
                     shape[1],
                     shape[2],
                     elements<int32_t>(args->experts),
                     int(ceil_div(last_size(args->x), INT8_BLOCK))};
    const int64_t blocks = lay_tiles<LargeTiles>(p) * most_useful_splits(p, args->backward);
    if (takes_large_tiles(context, p.out.count > SmallTiles::ROWS * p.matrices, blocks))
        return multiply<LargeTiles>(context, args, p);
    return multiply<SmallTiles>(context, args, p);
}

// Products with a matrix for each expert. The picks are sorted by expert, and our own GEMM reads and writes their rows
// through that list, so nothing is copied.
#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/gemm.cuh"

namespace {

// Expert e has the places from starts[e] to starts[e + 1], with its picks in order and their rows of x.
struct Groups {
    int32_t *starts, *picks, *rows;
};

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

const char *find_groups(rille_context *context, int slot, tensor x, tensor experts, int64_t count, Groups &groups) {
    int64_t picks = experts->count;
    auto *memory = static_cast<int32_t *>(context->workspace(context, (count + 1 + 2 * picks) * sizeof(int32_t)));
    if (!memory)
        return NO_WORKSPACE;
    groups = {memory, memory + count + 1, memory + count + 1 + picks};
    Sort p = {groups, elements<int32_t>(experts), int(count), int(picks), int(picks / x->shape[0]), {context, slot}};
    return launch(context, sort_picks, {count + 1, threads_for_row(picks, 4), 2 * FOLD_BYTES}, p);
}

// A matrix for each expert or, with a list, one matrix whose lines are taken in that order.
struct Listed : Matrix {
    const int32_t *list;

    DEVICE int64_t start_of(int64_t batch, int64_t line) const {
        return list ? list[line] * line_stride : Matrix::start_of(batch, line);
    }
    DEVICE void narrow(int first, int count) {
        list += first;
        lines = count;
    }
};

Listed listed_rows(tensor t, const int32_t *list, bool is_transposed = false) {
    rille_view batch = {t->data, t->dtype, 3, t->count, {1, t->shape[0], t->shape[1]}, {0, t->shape[1], 1}};
    Listed listed = {matrix_of(&batch), list};
    listed.is_by_rows = !is_transposed;
    return listed;
}

using ListedProduct = ProductOf<Listed>;

// Both kinds of product cover all picks. `narrow` cuts a copy down to the block's expert, or says that it has no work.

// The picks are the rows of the result.
struct ByRows {
    ListedProduct all;
    const int32_t *starts;

    // An upper bound on the squares down the result. Expert e has those from `first_slot` on: enough, and in order.
    int64_t blocks(int size) const {
        return all.batch == 0 ? 0 : (all.m / size + all.batch) * ceil_div(all.n, size);
    }
    DEVICE int first_slot(int expert, int size) const {
        return starts[expert] / size + expert;
    }

    DEVICE bool narrow(ListedProduct &p, Square &square, int size) const {
        int across = int(ceil_div(all.n, size)), slot = blockIdx.x / across, expert = 0;
        for (int beyond = int(all.batch); beyond - expert > 1;) {
            int middle = (expert + beyond) / 2;
            (first_slot(middle, size) <= slot ? expert : beyond) = middle;
        }
        int first = starts[expert], count = starts[expert + 1] - first;
        square = {expert, (slot - first_slot(expert, size)) * size, int(blockIdx.x % across) * size};
        p.out.narrow(first, count);
        p.a.narrow(first, count);
        p.m = count;
        return square.row < count;
    }
};

// The picks are the terms of its sums.
struct ByDepth {
    ListedProduct all;
    const int32_t *starts;

    int64_t blocks(int size) const {
        return squares(all, size);
    }

    DEVICE bool narrow(ListedProduct &p, Square &square, int size) const {
        square = own_square(all, size);
        int first = starts[square.batch], count = starts[square.batch + 1] - first;
        p.a.narrow(first, count);
        p.b.narrow(first, count);
        p.k = count;
        return count > 0;
    }
};

template <int SIZE, bool A_BY_ROWS, bool B_BY_ROWS, class Kind>
__global__ void __launch_bounds__(2 * SIZE, 1) multiply_groups_bf16(const __grid_constant__ Kind grouped) {
    ListedProduct p = grouped.all;
    Square square;
    if (grouped.narrow(p, square, SIZE))
        multiply_square_bf16<SIZE, A_BY_ROWS, B_BY_ROWS>(p, square);
}

template <class Kind>
__global__ void __launch_bounds__(THREADS) multiply_groups_f32(const __grid_constant__ Kind grouped) {
    ListedProduct p = grouped.all;
    Square square;
    if (grouped.narrow(p, square, F32_SIZE))
        multiply_square_f32(p, square);
}

template <int SIZE, bool A_BY_ROWS, bool B_BY_ROWS, class Kind>
const char *multiply(rille_context *context, const Kind &p) {
    if (!p.all.a.values.is_bf16)
        return launch(context, multiply_groups_f32<Kind>, {p.blocks(F32_SIZE), THREADS, 2 * sizeof(F32Panel)}, p);
    Geometry geometry = {p.blocks(SIZE), 2 * SIZE, STAGES * sizeof(Stage<SIZE, A_BY_ROWS, B_BY_ROWS>)};
    return launch(context, multiply_groups_bf16<SIZE, A_BY_ROWS, B_BY_ROWS, Kind>, geometry, p);
}

} // namespace

CUDA_BODY(grouped_matmul) {
    const int64_t picks = args->experts->count, count = args->weights->shape[0];
    if (picks == 0)
        return nullptr;
    TRY(check_sizes(picks, last_size(args->y), last_size(args->x)));
    Groups groups;
    TRY(find_groups(context, SLOT_grouped_matmul, args->x, args->experts, count, groups));
    Listed weights = {matrix_of(args->weights), nullptr}, none = {matrix_of(nullptr), nullptr};
    ByRows p = {{listed_rows(args->y, groups.picks), listed_rows(args->x, groups.rows), weights, none, count, picks,
                 last_size(args->y), last_size(args->x)},
                groups.starts};
    bool are_large = picks >= 128 * count;
    return with_constant<4>(2 * are_large + weights.is_by_rows, [&](auto choice) {
        return multiply < choice.value / 2 ? 128 : 64, true, choice.value % 2 == 1 > (context, p);
    });
}

CUDA_BODY(grouped_outer) {
    const int64_t picks = args->experts->count, count = args->dweights->shape[0];
    if (picks == 0)
        return nullptr;
    TRY(check_sizes(last_size(args->dy), last_size(args->x), picks));
    Groups groups;
    TRY(find_groups(context, SLOT_grouped_outer, args->x, args->experts, count, groups));
    Listed dweights = {matrix_of(args->dweights), nullptr};
    ByDepth p = {{dweights, listed_rows(args->dy, groups.picks, true), listed_rows(args->x, groups.rows), dweights,
                  count, last_size(args->dy), last_size(args->x), picks},
                 groups.starts};
    return multiply<128, false, true>(context, p);
}

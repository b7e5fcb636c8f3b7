// Products with a matrix for each expert. The picks are sorted by expert, and our own GEMM reads and writes their rows
// through that list, so nothing is copied.
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/groups.cuh"

namespace {

const char *find_groups(rille_context *context, int slot, tensor x, tensor experts, int64_t count, Groups &groups) {
    void *memory = context->workspace(context, Groups::bytes(experts->count, count));
    return memory ? sort_by_expert(context, slot, x, experts, count, memory, groups) : NO_WORKSPACE;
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
    Groups groups;

    int64_t blocks(int size) const {
        return Groups::most_tiles(all.m, all.batch, size) * ceil_div(all.n, size);
    }

    DEVICE bool narrow(ListedProduct &p, Square &square, int size) const {
        int across = int(ceil_div(all.n, size)), tile = blockIdx.x / across;
        int expert = groups.expert_of(tile, int(all.batch), size);
        int first = groups.starts[expert], count = groups.starts[expert + 1] - first;
        square = {expert, (tile - groups.first_tile(expert, size)) * size, int(blockIdx.x % across) * size};
        p.out.narrow(first, count);
        p.a.narrow(first, count);
        p.m = count;
        p.addend.values.data = nullptr; // it has none, and knowing that saves registers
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
                groups};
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

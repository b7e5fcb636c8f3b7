// Products with a matrix for each expert. The picks are sorted by expert.
#include "kernels/cpu/groups.h"
#include "kernels/cpu/tile.h"

enum { BLOCK_ROWS = 16 * TILE_ROWS, BLOCK_COLUMNS = 256, BLOCK_PICKS = 256 };

// `length` columns from `first` on, of the listed rows of a matrix.
static lines listed_rows(tensor t, const int32_t *rows, int64_t count, int64_t first, int64_t length) {
    return (lines){element_address(t, first), t->dtype, last_size(t), count, length, rows};
}

typedef struct {
    matrix left, out;
    panels right;
} product_scratch;

static product_scratch take_product_scratch(arena *from, tensor x) {
    product_scratch s;
    s.left = take_left(from, x->dtype, BLOCK_ROWS, last_size(x));
    s.out = take_matrix(from, x->dtype, BLOCK_ROWS, BLOCK_COLUMNS);
    s.right = take_panels(from, x->dtype, last_size(x), BLOCK_COLUMNS);
    return s;
}

static void multiply_group(const grouped_matmul_args *args, const product_scratch *s, groups g, int64_t expert,
                           int64_t column) {
    int64_t depth = last_size(args->x), columns = min_i64(BLOCK_COLUMNS, last_size(args->y) - column);
    if (g.starts[expert] < g.starts[expert + 1])
        pack_right_part(s->right, args->weights, expert * args->weights->strides[0], column, columns);
    for (int64_t place = g.starts[expert]; place < g.starts[expert + 1]; place += BLOCK_ROWS) {
        int64_t rows = min_i64(BLOCK_ROWS, g.starts[expert + 1] - place);
        pack_left_rows(s->left, listed_rows(args->x, g.rows + place, rows, 0, depth));
        multiply(s->out, (matrix){0}, s->left, s->right, rows, columns, depth);
        for (int64_t i = 0; i < rows; i++)
            // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): only an addend is a matrix with no data
            memcpy(element_address(args->y, g.picks[place + i] * last_size(args->y) + column),
                   matrix_from(s->out, i, 0).data, (size_t)(columns * dtype_size(args->y->dtype)));
    }
}

CPU_BODY(grouped_matmul) {
    int threads = team_size(context, args->y->count * last_size(args->x) / 8);
    int64_t count = args->weights->shape[0], blocks = ceil_div(last_size(args->y), BLOCK_COLUMNS);
    arena one = {0}, shared = {0};
    take_product_scratch(&one, args->x);
    take_groups(&shared, count, args->experts->count);
    char *memory = context->workspace(context, shared.used + (size_t)threads * one.used);
    if (!memory)
        return NO_WORKSPACE;
    groups g = take_groups(&(arena){memory, 0}, count, args->experts->count);
    sort_picks(g, count, args->experts, args->x);
#pragma omp parallel num_threads(threads)
    {
        arena own = {memory + shared.used + (size_t)omp_get_thread_num() * one.used, 0};
        product_scratch s = take_product_scratch(&own, args->x);
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < count * blocks; task++)
            multiply_group(args, &s, g, task / blocks, task % blocks * BLOCK_COLUMNS);
    }
    return NULL;
}

typedef struct {
    matrix left;
    panels right;
} outer_scratch;

static outer_scratch take_outer_scratch(arena *from, tensor x) {
    outer_scratch s;
    s.left = take_left(from, x->dtype, BLOCK_ROWS, BLOCK_PICKS);
    s.right = take_panels(from, x->dtype, BLOCK_PICKS, last_size(x));
    return s;
}

static void add_group(const grouped_outer_args *args, const outer_scratch *s, groups g, int64_t expert) {
    int64_t inputs = last_size(args->x), outputs = last_size(args->dy);
    matrix all = {element_address(args->dweights, expert * outputs * inputs), RILLE_F32, inputs};
    for (int64_t place = g.starts[expert]; place < g.starts[expert + 1]; place += BLOCK_PICKS) {
        int64_t picks = min_i64(BLOCK_PICKS, g.starts[expert + 1] - place);
        pack_right_rows(s->right, listed_rows(args->x, g.rows + place, picks, 0, inputs), 0);
        for (int64_t first = 0; first < outputs; first += BLOCK_ROWS) {
            int64_t rows = min_i64(BLOCK_ROWS, outputs - first);
            pack_left_columns(s->left, listed_rows(args->dy, g.picks + place, picks, first, rows));
            multiply(matrix_from(all, first, 0), matrix_from(all, first, 0), s->left, s->right, rows, inputs, picks);
        }
    }
}

CPU_BODY(grouped_outer) {
    int threads = team_size(context, args->dy->count * last_size(args->x) / 8);
    int64_t count = args->dweights->shape[0];
    arena one = {0}, shared = {0};
    take_outer_scratch(&one, args->x);
    take_groups(&shared, count, args->experts->count);
    char *memory = context->workspace(context, shared.used + (size_t)threads * one.used);
    if (!memory)
        return NO_WORKSPACE;
    groups g = take_groups(&(arena){memory, 0}, count, args->experts->count);
    sort_picks(g, count, args->experts, args->x);
#pragma omp parallel num_threads(threads)
    {
        arena own = {memory + shared.used + (size_t)omp_get_thread_num() * one.used, 0};
        outer_scratch s = take_outer_scratch(&own, args->x);
#pragma omp for schedule(dynamic) nowait
        for (int64_t expert = 0; expert < count; expert++)
            add_group(args, &s, g, expert);
    }
    return NULL;
}

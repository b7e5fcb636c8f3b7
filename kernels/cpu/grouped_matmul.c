// Products with a matrix for each expert. The picks are sorted by expert, and each product packs its own operands:
// experts are most of a model, so a lasting packed copy would nearly double its memory.
#include "kernels/cpu/tile.h"

enum { BLOCK_ROWS = 16 * TILE_ROWS, BLOCK_COLUMNS = 256, BLOCK_PICKS = 256 };

// Expert e has the places from starts[e] to starts[e + 1], with its picks in order and their rows of x.
typedef struct {
    int32_t *starts, *picks, *rows;
} groups;

static groups take_groups(arena *from, int64_t experts, int64_t picks) {
    groups g;
    g.starts = arena_take(from, (experts + 2) * (int64_t)sizeof(int32_t));
    g.picks = arena_take(from, picks * (int64_t)sizeof(int32_t));
    g.rows = arena_take(from, picks * (int64_t)sizeof(int32_t));
    return g;
}

// A counting sort.
static void sort_picks(groups g, int64_t count, tensor experts, tensor x) {
    const int32_t *expert_of = experts->data;
    memset(g.starts, 0, (size_t)(count + 2) * sizeof *g.starts);
    for (int64_t pick = 0; pick < experts->count; pick++)
        g.starts[expert_of[pick] + 2]++;
    for (int64_t i = 2; i < count + 2; i++)
        g.starts[i] += g.starts[i - 1];
    for (int64_t pick = 0; pick < experts->count; pick++) {
        int32_t place = g.starts[expert_of[pick] + 1]++;
        g.picks[place] = (int32_t)pick;
        g.rows[place] = (int32_t)(pick / (experts->count / x->shape[0]));
    }
}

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

static void pack_weight(panels to, tensor weights, int64_t expert, int64_t column, int64_t columns) {
    const int64_t *strides = weights->strides, depth = weights->shape[1];
    const void *data = element_address(weights, expert * strides[0] + column * strides[2]);
    if (strides[2] == 1 || last_size(weights) == 1)
        pack_right_rows(to, (lines){data, weights->dtype, strides[1], depth, columns, NULL}, 0);
    else
        pack_right_columns(to, (lines){data, weights->dtype, strides[2], columns, depth, NULL}, 0);
}

static void multiply_group(const grouped_matmul_args *args, const product_scratch *s, groups g, int64_t expert,
                           int64_t column) {
    int64_t depth = last_size(args->x), columns = min_i64(BLOCK_COLUMNS, last_size(args->y) - column);
    if (g.starts[expert] < g.starts[expert + 1])
        pack_weight(s->right, args->weights, expert, column, columns);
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

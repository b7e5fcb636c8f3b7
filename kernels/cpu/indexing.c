#include "kernels/cpu/cpu.h"

// Where index[outer, n, column] points in `table`, an [A, R, B] tensor.
static int64_t indexed_offset(tensor table, tensor index, int64_t outer, int64_t n, int64_t column) {
    int64_t row = get_integer(index, outer * index->strides[0] + n * index->strides[1] + column * index->strides[2]);
    return (outer * table->shape[1] + row) * table->shape[2] + column;
}

// How many adjacent columns share their index: all of them for an embedding or a cache write.
static int64_t span_of(tensor index) {
    return index->strides[2] == 0 ? index->shape[2] : 1;
}

CPU_BODY(gather) {
    tensor x = args->x, y = args->y;
    int64_t picks = y->shape[1], inner = y->shape[2], span = span_of(args->index);
#pragma omp parallel for num_threads(team_size(context, y->count))
    for (int64_t row = 0; row < y->shape[0] * picks; row++) {
        for (int64_t column = 0; column < inner; column += span) {
            int64_t from = indexed_offset(x, args->index, row / picks, row % picks, column);
            memcpy(element_address(y, row * inner + column), element_address(x, from),
                   (size_t)(span * dtype_size(x->dtype)));
        }
    }
    return NULL;
}

// Threads own columns, so repeated indices add up in order of n.
enum { COLUMNS_PER_TASK = 128 };

static void scatter_columns(const scatter_args *args, int64_t outer, int64_t first, int64_t end) {
    tensor out = args->out, x = args->x;
    int64_t picks = x->shape[1], span = min_i64(span_of(args->index), LANES);
    bool copies_rows = args->mode == SCATTER_SET && out->dtype == x->dtype && args->index->strides[2] == 0;
    for (int64_t n = 0; n < picks; n++) {
        if (copies_rows) {
            memcpy(element_address(out, indexed_offset(out, args->index, outer, n, first)),
                   element_address(x, outer * x->strides[0] + n * x->strides[1] + first),
                   (size_t)((end - first) * dtype_size(x->dtype)));
            continue;
        }
        for (int64_t column = first; column < end; column += span) {
            int64_t to = indexed_offset(out, args->index, outer, n, column), count = min_i64(span, end - column);
            vec value = vec_load(x, outer * x->strides[0] + n * x->strides[1] + column, count);
            vec_store(out, to, count, args->mode == SCATTER_ADD ? vec_load(out, to, count) + value : value);
        }
    }
}

CPU_BODY(scatter) {
    if (!is_floating(args->out->dtype) || !is_floating(args->x->dtype))
        return reference_scatter(context, args);
    int64_t inner = args->x->shape[2], blocks = ceil_div(inner, COLUMNS_PER_TASK);
#pragma omp parallel for num_threads(team_size(context, args->x->count))
    for (int64_t task = 0; task < args->x->shape[0] * blocks; task++) {
        int64_t first = task % blocks * COLUMNS_PER_TASK;
        scatter_columns(args, task / blocks, first, min_i64(inner, first + COLUMNS_PER_TASK));
    }
    return NULL;
}

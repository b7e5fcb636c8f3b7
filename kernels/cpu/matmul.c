// Cuts a product into blocks that stay in cache, and shares them among threads.
#include "kernels/cpu/tile.h"

enum {
    DEPTH_BLOCK = 2048,      // deeper products go in passes, which carry their sums in f32
    LEFT_BYTES = 224 * 1024, // a thread's block of the left operand: under half of a small L2 cache
    LINES_PER_TASK = 64,
    WIDEN_FROM_ROWS = 24, // from here on, widening a bf16 panel once beats widening it in every tile
};

// A matrix in which the elements of each row, or else those of each column, are adjacent.
typedef struct {
    const char *data;
    rille_dtype dtype;
    int64_t stride;
    bool by_rows;
} operand;

static operand operand_of(tensor t, int64_t offset) {
    int64_t row_stride = t->strides[t->rank - 2], column_stride = t->strides[t->rank - 1];
    bool by_rows = column_stride == 1 || last_size(t) == 1;
    return (operand){element_address(t, offset), t->dtype, by_rows ? row_stride : column_stride, by_rows};
}

static lines block_of(operand m, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    int64_t offset = m.by_rows ? row * m.stride + column : column * m.stride + row;
    int64_t count = m.by_rows ? rows : columns, length = m.by_rows ? columns : rows;
    return (lines){m.data + offset * dtype_size(m.dtype), m.dtype, m.stride, count, length, NULL};
}

// Call from every thread of a team.
static void pack_right(panels to, operand b, int64_t first, int64_t depth, int64_t columns) {
    int64_t count = b.by_rows ? depth : columns;
#pragma omp for
    for (int64_t line = 0; line < count; line += LINES_PER_TASK) {
        int64_t some = min_i64(LINES_PER_TASK, count - line);
        if (b.by_rows)
            pack_right_rows(panels_from(to, line, 0), block_of(b, first + line, some, 0, columns), 0);
        else
            pack_right_columns(panels_from(to, 0, line), block_of(b, first, depth, line, some), 0);
    }
}

static panels whole_panels(tensor packed, int64_t depth) {
    return (panels){packed->data, packed->dtype, words_in(packed->dtype, depth) * TILE_COLUMNS};
}

CPU_BODY(pack_matrix) {
    int64_t depth = args->b->shape[0];
#pragma omp parallel num_threads(team_size(context, args->b->count))
    pack_right(whole_panels(args->packed, depth), operand_of(args->b, 0), 0, depth, args->b->shape[1]);
    return NULL;
}

typedef struct {
    int64_t rows, columns, depth, pass_depth, block_rows;
    matrix left;    // block_rows for each thread
    panels right;   // one pass, unless it came packed
    panels widened; // one for each thread, where that pays
    matrix carried; // sums between passes, unless the result is f32 and can hold them
} plan;

static plan plan_for(const matmul_args *args, int threads, arena *memory) {
    plan p = {.rows = args->a->shape[1], .columns = args->b->shape[2], .depth = args->a->shape[2]};
    int64_t passes = max_i64(1, ceil_div(p.depth, DEPTH_BLOCK));
    p.pass_depth = max_i64(2, round_up(ceil_div(p.depth, passes), 2));

    matrix row = take_left(&(arena){0}, args->a->dtype, 1, p.pass_depth);
    int64_t blocks = ceil_div(p.rows * row.stride * dtype_size(row.dtype), LEFT_BYTES);
    p.block_rows = round_up(ceil_div(p.rows, blocks), TILE_ROWS);

    p.left = take_left(memory, args->a->dtype, threads * p.block_rows, p.pass_depth);
    if (!args->packed)
        p.right = take_panels(memory, args->b->dtype, p.pass_depth, p.columns);
    if (args->b->dtype != p.left.dtype && p.block_rows >= WIDEN_FROM_ROWS)
        p.widened = take_panels(memory, RILLE_F32, p.pass_depth, (int64_t)threads * TILE_COLUMNS);
    if (passes > 1 && args->out->dtype != RILLE_F32)
        p.carried = take_matrix(memory, RILLE_F32, p.rows, p.columns);
    return p;
}

// One stretch of the depth, as one thread sees it.
typedef struct {
    matrix out, addend;
    operand a;
    panels right;
    int64_t first, depth;
    int64_t packed_row; // where the block of `a` that this thread holds starts
} pass;

// Some rows of one block, times one panel. A thread packs a block of `a` when it first needs it.
static void run_task(const plan *p, pass *s, int64_t row, int64_t rows, int64_t column) {
    matrix left = matrix_from(p->left, omp_get_thread_num() * p->block_rows, 0);
    int64_t block = row / p->block_rows * p->block_rows;
    if (block != s->packed_row) {
        lines whole_block = block_of(s->a, block, min_i64(p->block_rows, p->rows - block), s->first, s->depth);
        (s->a.by_rows ? pack_left_rows : pack_left_columns)(left, whole_block);
        s->packed_row = block;
    }
    panels panel = panels_from(s->right, 0, column);
    panels following = panels_from(s->right, 0, column + TILE_COLUMNS < p->columns ? column + TILE_COLUMNS : 0);
    upcoming next = {(const char *)following.words, words_in(panel.dtype, s->depth) * TILE_COLUMNS * 4};
    if (p->widened.words) {
        panels own = panels_from(p->widened, 0, (int64_t)omp_get_thread_num() * TILE_COLUMNS);
        widen_panel(own, panel, s->depth);
        panel = own;
    }
    multiply_panel(matrix_from(s->out, row, column), matrix_from(s->addend, row, column),
                   matrix_from(left, row - block, 0), panel, rows, min_i64(TILE_COLUMNS, p->columns - column),
                   round_up(s->depth, s->right.dtype == RILLE_BF16 ? 2 : 1), &next);
}

// Call from every thread of a team. There is no barrier at the end.
static void run_pass(const plan *p, pass s) {
    int64_t panel_count = ceil_div(p->columns, TILE_COLUMNS);
    if (p->rows > p->block_rows) {
#pragma omp for schedule(guided) nowait
        for (int64_t task = 0; task < ceil_div(p->rows, p->block_rows) * panel_count; task++) {
            int64_t row = task / panel_count * p->block_rows;
            run_task(p, &s, row, min_i64(p->block_rows, p->rows - row), task % panel_count * TILE_COLUMNS);
        }
        return;
    }
    // As in decoding: there may be only a few panels, so equal shares must cut through them.
    int64_t total = panel_count * p->rows, thread = omp_get_thread_num(), threads = omp_get_num_threads();
    for (int64_t at = total * thread / threads, end = total * (thread + 1) / threads, rows = 0; at < end; at += rows) {
        rows = min_i64(p->rows - at % p->rows, end - at);
        run_task(p, &s, at % p->rows, rows, at / p->rows * TILE_COLUMNS);
    }
}

static matrix matrix_of(tensor t, int64_t batch) {
    return t ? (matrix){element_address(t, batch * t->strides[0]), t->dtype, t->strides[1]} : (matrix){0};
}

static void run_passes(const plan *p, const matmul_args *args, int64_t batch) {
    operand a = operand_of(args->a, batch * args->a->strides[0]), b = operand_of(args->b, batch * args->b->strides[0]);
    matrix out = matrix_of(args->out, batch), addend = matrix_of(args->addend, batch);
    for (int64_t first = 0; first == 0 || first < p->depth; first += p->pass_depth) {
        int64_t depth = min_i64(p->pass_depth, p->depth - first);
        panels right = args->packed ? panels_from(whole_panels(args->packed, p->depth), first, 0) : p->right;
        if (first > 0 || batch > 0) {
#pragma omp barrier
        }
        if (!args->packed)
            pack_right(right, b, first, depth, p->columns);
        matrix sums = first + depth < p->depth && p->carried.data ? p->carried : out;
        run_pass(p, (pass){sums, addend, a, right, first, depth, -1});
        addend = sums;
    }
}

CPU_BODY(matmul) {
    if (args->out->count == 0)
        return NULL;
    int threads = team_size(context, args->out->count / args->out->shape[0] * (args->a->shape[2] + 8) / 8);
    arena memory = {0};
    plan_for(args, threads, &memory);
    memory = (arena){context->workspace(context, memory.used), 0};
    if (!memory.base)
        return NO_WORKSPACE;
    plan p = plan_for(args, threads, &memory);
#pragma omp parallel num_threads(threads)
    for (int64_t batch = 0; batch < args->out->shape[0]; batch++)
        run_passes(&p, args, batch);
    return NULL;
}

// Cuts a product into blocks that stay in cache, and shares them among threads. Operands are packed anew in each call,
// so that a weight is stored only once.
#include "kernels/cpu/matmul.h"

enum {
    DEPTH_BLOCK = 2048,      // deeper products go in passes, which carry their sums in f32
    COLUMN_BLOCK = 2048,     // of the right operand, which the threads pack together
    LEFT_BYTES = 224 * 1024, // a thread's block of the left operand: under half of a small L2 cache
    ONE_BLOCK_ROWS = 128,    // up to these are one block, however deep they are
    FEW_ROWS = 256,          // up to these, a weight is not worth transposing into panels
    FEW_COLUMNS = 48,        // unless it is as small as LoRA's A
    LINES_PER_TASK = 64,
};

// A task is a block of rows times a panel.
typedef struct {
    rille_dtype dtype;
    int64_t rows, rank, low_width, pass_depth, pass_columns, block_rows;
    int threads;
    share *shares;
    panels right;   // one pass; but if there is only one block of rows, each task packs its own
    matrix carried; // sums between passes, unless the result is f32 and can hold them
    char *scratches;
    size_t scratch_bytes;
} plan;

// A thread's own.
typedef struct {
    matrix left, low, start;
    panels right, up;
} scratch;

static scratch take_scratch(const plan *p, arena *from) {
    scratch s = {.left = take_left(from, p->dtype, p->block_rows, p->pass_depth)};
    if (p->block_rows == p->rows)
        s.right = take_panels(from, p->dtype, p->pass_depth, TILE_COLUMNS);
    if (p->rank > 0) {
        s.low = take_left(from, p->dtype, p->block_rows, p->low_width);
        s.up = take_panels(from, p->dtype, p->rank, TILE_COLUMNS);
        s.start = take_matrix(from, RILLE_F32, p->block_rows, TILE_COLUMNS);
    }
    return s;
}

static int64_t block_rows_for(int64_t rows, int64_t row_bytes, int threads) {
    int64_t blocks = ceil_div(rows * row_bytes, LEFT_BYTES);
    if (rows <= ONE_BLOCK_ROWS)
        return rows;
    // Threads that have whole blocks to themselves pack each only once.
    if (rows >= round_up(blocks, threads) * 8 * TILE_ROWS)
        blocks = round_up(blocks, threads);
    return min_i64(rows, round_up(ceil_div(rows, blocks), TILE_ROWS));
}

static plan plan_for(const matmul_args *args, int threads, arena *memory) {
    plan p = {args->a->dtype, args->a->shape[1], .threads = threads};
    p.rank = args->up ? args->up->shape[1] : 0;
    p.low_width = args->low ? last_size(args->low) : 0;
    int64_t depth = last_size(args->a), columns = last_size(args->b), passes = max_i64(1, ceil_div(depth, DEPTH_BLOCK));
    p.pass_depth = max_i64(2, round_up(ceil_div(depth, passes), 2));

    matrix row = take_left(&(arena){0}, p.dtype, 1, p.pass_depth);
    p.block_rows = block_rows_for(p.rows, row.stride * dtype_size(row.dtype), threads);
    p.pass_columns = p.block_rows == p.rows ? columns : min_i64(columns, COLUMN_BLOCK);

    p.shares = arena_take(memory, threads * (int64_t)sizeof(share));
    if (p.block_rows < p.rows)
        p.right = take_panels(memory, p.dtype, p.pass_depth, p.pass_columns);
    if (passes > 1 && args->out->dtype != RILLE_F32)
        p.carried = take_matrix(memory, RILLE_F32, p.rows, p.pass_columns);
    arena one = {0};
    take_scratch(&p, &one);
    p.scratch_bytes = one.used;
    p.scratches = arena_take(memory, threads * (int64_t)one.used);
    return p;
}

// One stretch of the depth and of the columns. Only the first of a sum has `low` and `up`.
typedef struct {
    matrix out, addend;
    operand a, b, low, up;
    fused_layers layers;
    int64_t depth, first_column, columns;
} pass;

// Call from every thread of a team.
static void pack_together(panels to, const pass *s) {
    int64_t count = s->b.by_rows ? s->depth : s->columns;
#pragma omp for schedule(dynamic)
    for (int64_t line = 0; line < count; line += LINES_PER_TASK) {
        int64_t some = min_i64(LINES_PER_TASK, count - line);
        if (s->b.by_rows)
            pack_right(panels_from(to, line, 0), operand_from(s->b, line, 0), some, s->columns);
        else
            pack_right(panels_from(to, 0, line), operand_from(s->b, 0, line), s->depth, some);
    }
}

// Call from every thread of a team.
static void run_pass(const plan *p, const pass *s) {
    const scratch own = take_scratch(p, &(arena){p->scratches + (size_t)omp_get_thread_num() * p->scratch_bytes, 0});
    if (p->right.words)
        pack_together(p->right, s);
    int64_t held_row = -1, tasks_across = ceil_div(s->columns, TILE_COLUMNS);
    matrix left = {0}, low = {0};
    for (share_walk walk = {p->shares, p->threads, 0, 0}; take_task(&walk);) {
        int64_t row = walk.task / tasks_across * p->block_rows, column = walk.task % tasks_across * TILE_COLUMNS;
        int64_t rows = min_i64(p->block_rows, p->rows - row), width = min_i64(TILE_COLUMNS, s->columns - column);
        if (row != held_row) {
            left = left_block(own.left, operand_from(s->a, row, 0), rows, s->depth);
            low = s->low.data ? left_block(own.low, operand_from(s->low, row, 0), rows, p->low_width) : low;
            held_row = row;
        }
        matrix start = matrix_from(s->addend, row, column);
        if (s->low.data) {
            pack_right(own.up, operand_from(s->up, 0, column), p->rank, width);
            const matrix stretch = matrix_from(low, 0, layer_at(s->layers, s->first_column + column) * p->rank);
            multiply_panel(own.start, start, stretch, own.up, rows, width, p->rank, &(upcoming){0});
            start = own.start;
        }
        panels panel = p->right.words ? panels_from(p->right, 0, column) : own.right;
        if (!p->right.words)
            pack_right(panel, operand_from(s->b, 0, column), s->depth, width);
        int64_t following = (walk.task + tasks_across + walk_direction(&walk)) % tasks_across * TILE_COLUMNS;
        upcoming next = {0};
        if (p->right.words)
            next = (upcoming){(const char *)panels_from(p->right, 0, following).words, p->right.stride * 4};
        multiply_panel(matrix_from(s->out, row, column), start, left, panel, rows, width, s->depth, &next);
    }
}

static void run_passes(const plan *p, const matmul_args *args, int64_t batch, int64_t column) {
    const matrix out = matrix_of(args->out, batch, column);
    pass s = {.addend = matrix_of(args->addend, batch, column), .layers = args->layers, .first_column = column};
    s.columns = min_i64(p->pass_columns, last_size(args->out) - column);
    if (p->rank > 0) {
        s.low = operand_of(args->low, batch);
        s.up = operand_from(operand_of(args->up, batch), 0, column);
    }
    for (int64_t first = 0, depth = last_size(args->a); first == 0 || first < depth; first += p->pass_depth) {
        s.depth = min_i64(p->pass_depth, depth - first);
        s.out = first + s.depth < depth && p->carried.data ? p->carried : out;
        s.a = operand_from(operand_of(args->a, batch), 0, first);
        s.b = operand_from(operand_of(args->b, batch), first, column);
        deal_shares(p->shares, p->threads, ceil_div(p->rows, p->block_rows) * ceil_div(s.columns, TILE_COLUMNS));
#pragma omp parallel num_threads(p->threads)
        run_pass(p, &s);
        s.addend = s.out;
        s.low = (operand){0};
    }
}

static const char *multiply_all(rille_context *context, const matmul_args *args) {
    int threads = team_size(context, args->out->count / args->out->shape[0] * (args->a->shape[2] + 8) / 8);
    if (args->a->shape[1] <= FEW_ROWS && last_size(args->b) > FEW_COLUMNS && !operand_of(args->b, 0).by_rows)
        return multiply_few_rows(context, args, threads);
    arena memory = {0};
    plan_for(args, threads, &memory);
    memory = (arena){context->workspace(context, memory.used), 0};
    if (!memory.base)
        return NO_WORKSPACE;
    plan p = plan_for(args, threads, &memory);
    for (int64_t batch = 0; batch < args->out->shape[0]; batch++) {
        for (int64_t column = 0; column < last_size(args->out); column += p.pass_columns)
            run_passes(&p, args, batch, column);
    }
    return NULL;
}

// Only LoRA's narrow products have a scale, so it gets a pass of its own and stays out of the micro-kernel.
static void scale_rows(tensor out, float scale) {
    for (int64_t row = 0; row < out->shape[0] * out->shape[1]; row++) {
        const int64_t start = row / out->shape[1] * out->strides[0] + row % out->shape[1] * out->strides[1];
        for (int64_t column = 0; column < last_size(out); column += LANES) {
            const int64_t left = last_size(out) - column;
            vec_store(out, start + column, left, vec_load(out, start + column, left) * scale);
        }
    }
}

CPU_BODY(matmul) {
    if (args->out->count == 0)
        return NULL;
    const char *failure = multiply_all(context, args);
    if (!failure && args->scale != 0)
        scale_rows(args->out, (float)args->scale);
    return failure;
}

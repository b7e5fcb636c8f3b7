// The micro-kernel. `rows` and `dtype` are constants wherever it is inlined, so its sums stay in registers.
#include "kernels/cpu/tile.h"

typedef vec tile[TILE_ROWS][TILE_VECTORS];

ALWAYS_INLINE void add_outer_product(tile sums, int rows, const float *left, int64_t stride, const vec *right) {
    UNROLLED for (int i = 0; i < rows; i++) {
        vec factor = vec_of(left[i * stride]);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = vec_fma(factor, right[j], sums[i][j]);
        }
    }
}

ALWAYS_INLINE void add_f32_word(tile sums, int rows, matrix left, int64_t word, const vec *right) {
    add_outer_product(sums, rows, (const float *)left.data + word, left.stride, right);
}

#ifdef HAS_PAIR_DOT
ALWAYS_INLINE void add_bf16_word(tile sums, int rows, matrix left, int64_t word, const vec *right) {
    UNROLLED for (int i = 0; i < rows; i++) {
        uint32_t pair;
        memcpy(&pair, (const uint16_t *)left.data + i * left.stride + 2 * word, sizeof pair);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = vec_pair_dot((vec_bits){0} + pair, (vec_bits)right[j], sums[i][j]);
        }
    }
}
#else
ALWAYS_INLINE void add_bf16_word(tile sums, int rows, matrix left, int64_t word, const vec *right) {
    vec widened[TILE_VECTORS];
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        widened[j] = (vec)((vec_bits)right[j] << 16);
    }
    add_outer_product(sums, rows, (const float *)left.data + 2 * word, left.stride, widened);
    // Makes the compiler read the pairs again: there is no register to spare for them.
    __asm__ volatile("" ::: "memory");
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        widened[j] = (vec)((vec_bits)right[j] & 0xffff0000);
    }
    add_outer_product(sums, rows, (const float *)left.data + 2 * word + 1, left.stride, widened);
}
#endif

// What one call of the micro-kernel works on. `out` and `start` are a whole tile wide.
typedef struct {
    matrix out, start, left; // `start` has no data where the sums start from 0
    panels right;
    int64_t words;
    const char *ahead; // fetched into the second-level cache, `ahead_step` bytes for each word
    int64_t ahead_step;
} tile_task;

ALWAYS_INLINE void load_tile(tile sums, int rows, rille_dtype dtype, matrix from) {
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = vec_load_as(dtype, from.data, i * from.stride + (int64_t)j * LANES, LANES);
        }
    }
}

ALWAYS_INLINE void store_tile(matrix to, rille_dtype dtype, tile sums, int rows) {
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            vec_write_as(dtype, to.data, i * to.stride + (int64_t)j * LANES, sums[i][j]);
        }
    }
}

ALWAYS_INLINE void multiply_tile(int rows, rille_dtype dtype, const tile_task *task) {
    tile sums = {0};
    if (task->start.data && task->start.dtype == RILLE_BF16)
        load_tile(sums, rows, RILLE_BF16, task->start);
    else if (task->start.data)
        load_tile(sums, rows, RILLE_F32, task->start);
    const tile_task t = *task;
    for (int64_t word = 0; word < t.words; word++) {
        const vec *right = (const vec *)(t.right.words + word * TILE_COLUMNS);
        __builtin_prefetch(t.ahead + word * t.ahead_step, 0, 2);
        if (dtype == RILLE_BF16)
            add_bf16_word(sums, rows, t.left, word, right);
        else
            add_f32_word(sums, rows, t.left, word, right);
    }
    if (task->out.dtype == RILLE_BF16)
        store_tile(task->out, RILLE_BF16, sums, rows);
    else
        store_tile(task->out, RILLE_F32, sums, rows);
}

// Not inlined, so that the loops above have every register to themselves.
static __attribute__((noinline)) void multiply_any_tile(int64_t rows, const tile_task *task) {
    UNROLLED for (int constant = 1; constant <= TILE_ROWS; constant++) {
        if (rows == constant && task->right.dtype == RILLE_BF16)
            multiply_tile(constant, RILLE_BF16, task);
        else if (rows == constant)
            multiply_tile(constant, RILLE_F32, task);
    }
}

static void copy_rows(matrix to, matrix from, int64_t rows, int64_t width) {
    for (int64_t i = 0; i < rows; i++)
        memcpy(matrix_from(to, i, 0).data, matrix_from(from, i, 0).data, (size_t)(width * dtype_size(to.dtype)));
}

// A tile that is cut short goes through whole ones on the stack, in the same dtypes, so it rounds as they do.
static void multiply_narrow_tile(int64_t rows, int64_t width, tile_task task) {
    tile start = {0}, result;
    const matrix out = task.out;
    if (task.start.data) {
        const matrix staged = {start, task.start.dtype, TILE_COLUMNS};
        copy_rows(staged, task.start, rows, width);
        task.start = staged;
    }
    task.out = (matrix){result, out.dtype, TILE_COLUMNS};
    multiply_any_tile(rows, &task);
    copy_rows(out, task.out, rows, width);
}

static void prefetch_tile(matrix m, int64_t rows) {
    int64_t size = dtype_size(m.dtype);
    for (int64_t i = 0; m.data && i < rows; i++) {
        for (int64_t at = 0; at < TILE_COLUMNS * size; at += CACHE_LINE)
            __builtin_prefetch((const char *)m.data + i * m.stride * size + at);
    }
}

void multiply_panel(matrix out, matrix addend, matrix left, panels right, int64_t rows, int64_t width, int64_t depth,
                    const upcoming *next) {
    tile_task task = {.right = right, .words = words_in(right.dtype, depth), .ahead = (const char *)right.words};
    if (next && task.words > 0) {
        task.ahead = next->data;
        task.ahead_step = min_i64(CACHE_LINE, next->bytes / (ceil_div(rows, TILE_ROWS) * task.words));
    }
    for (int64_t row = 0, height = 0; row < rows; row += height) {
        height = next_tile_rows(rows - row);
        task.out = matrix_from(out, row, 0);
        task.start = matrix_from(addend, row, 0);
        task.left = matrix_from(left, row, 0);
        if (next) {
            prefetch_tile(task.out, height);
            prefetch_tile(matrix_from(addend, row + height, 0), min_i64(TILE_ROWS, rows - row - height));
        }
        if (width == TILE_COLUMNS)
            multiply_any_tile(height, &task);
        else
            multiply_narrow_tile(height, width, task);
        task.ahead += task.words * task.ahead_step;
    }
}

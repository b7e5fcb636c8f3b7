// The micro-kernel. A tile's shape and `dtype` are constants wherever it is inlined, so its sums stay in registers.
#include "kernels/cpu/tile.h"

// A tile of half the width or less may be twice as tall, or else it would wait on its own sums.
enum { TALL_ROWS = 2 * TILE_ROWS };

typedef vec tile[TALL_ROWS][TILE_VECTORS];

typedef struct {
    int rows, vectors;
} tile_shape;

ALWAYS_INLINE void add_f32_word(tile sums, tile_shape shape, matrix left, int64_t word, const vec *right) {
    UNROLLED for (int i = 0; i < shape.rows; i++) {
        vec factor = vec_of(((const float *)left.data)[i * left.stride + word]);
        UNROLLED for (int j = 0; j < shape.vectors; j++) {
            sums[i][j] = vec_fma(factor, right[j], sums[i][j]);
        }
    }
}

#ifdef HAS_PAIR_DOT
ALWAYS_INLINE void add_bf16_word(tile sums, tile_shape shape, matrix left, int64_t word, const vec *right) {
    UNROLLED for (int i = 0; i < shape.rows; i++) {
        uint32_t pair;
        memcpy(&pair, (const uint16_t *)left.data + i * left.stride + 2 * word, sizeof pair);
        UNROLLED for (int j = 0; j < shape.vectors; j++) {
            sums[i][j] = vec_pair_dot((vec_bits){0} + pair, (vec_bits)right[j], sums[i][j]);
        }
    }
}
#endif

// What one call of the micro-kernel works on. `out` and `start` are whole vectors wide.
typedef struct {
    matrix out, start, left; // `start` has no data where the sums start from 0
    panels right;
    int64_t words;
    const char *ahead; // fetched into the second-level cache, `ahead_step` bytes for each word
    int64_t ahead_step;
} tile_task;

ALWAYS_INLINE void load_tile(tile sums, tile_shape shape, rille_dtype dtype, matrix from) {
    UNROLLED for (int i = 0; i < shape.rows; i++) {
        UNROLLED for (int j = 0; j < shape.vectors; j++) {
            sums[i][j] = vec_load_as(dtype, from.data, i * from.stride + (int64_t)j * LANES, LANES);
        }
    }
}

ALWAYS_INLINE void store_tile(matrix to, rille_dtype dtype, tile sums, tile_shape shape) {
    UNROLLED for (int i = 0; i < shape.rows; i++) {
        UNROLLED for (int j = 0; j < shape.vectors; j++) {
            vec_write_as(dtype, to.data, i * to.stride + (int64_t)j * LANES, sums[i][j]);
        }
    }
}

ALWAYS_INLINE void multiply_tile(tile_shape shape, rille_dtype dtype, const tile_task *task) {
    tile sums = {0};
    if (task->start.data && task->start.dtype == RILLE_BF16)
        load_tile(sums, shape, RILLE_BF16, task->start);
    else if (task->start.data)
        load_tile(sums, shape, RILLE_F32, task->start);
    const tile_task t = *task;
    for (int64_t word = 0; word < t.words; word++) {
        const vec *right = (const vec *)(t.right.words + word * TILE_COLUMNS);
        __builtin_prefetch(t.ahead + word * t.ahead_step, 0, 2);
#ifdef HAS_PAIR_DOT
        if (dtype == RILLE_BF16)
            add_bf16_word(sums, shape, t.left, word, right);
#endif
        if (dtype == RILLE_F32)
            add_f32_word(sums, shape, t.left, word, right);
    }
    if (task->out.dtype == RILLE_BF16)
        store_tile(task->out, RILLE_BF16, sums, shape);
    else
        store_tile(task->out, RILLE_F32, sums, shape);
}

ALWAYS_INLINE void multiply_tile_if(tile_shape shape, int rows, int vectors, const tile_task *task) {
    if (shape.rows == rows && operand_dtype(task->right.dtype) == RILLE_BF16)
        multiply_tile((tile_shape){rows, vectors}, RILLE_BF16, task);
    else if (shape.rows == rows)
        multiply_tile((tile_shape){rows, vectors}, RILLE_F32, task);
}

ALWAYS_INLINE void multiply_tile_of_width(tile_shape shape, int vectors, const tile_task *task) {
    if (vectors > TILE_VECTORS || shape.vectors != vectors)
        return;
    UNROLLED for (int rows = 1; rows <= TILE_ROWS; rows++) {
        multiply_tile_if(shape, rows, vectors, task);
    }
    if (2 * vectors <= TILE_VECTORS)
        multiply_tile_if(shape, TALL_ROWS, vectors, task);
}

// Not inlined, so that the loops above have every register to themselves. GCC would not unroll a loop over the widths.
static __attribute__((noinline)) void multiply_any_tile(tile_shape shape, const tile_task *task) {
    multiply_tile_of_width(shape, 1, task);
    multiply_tile_of_width(shape, 2, task);
    multiply_tile_of_width(shape, 3, task);
    multiply_tile_of_width(shape, 4, task);
}

static void copy_rows(matrix to, matrix from, int64_t rows, int64_t width) {
    for (int64_t i = 0; i < rows; i++)
        // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): only an addend is a matrix with no data
        memcpy(matrix_from(to, i, 0).data, matrix_from(from, i, 0).data, (size_t)(width * dtype_size(to.dtype)));
}

// A tile whose last vector is cut short goes through whole ones on the stack, in the same dtypes, so it rounds alike.
static void multiply_ragged_tile(tile_shape shape, int64_t width, tile_task task) {
    tile start = {0}, result;
    const matrix out = task.out;
    if (task.start.data) {
        const matrix staged = {start, task.start.dtype, TILE_COLUMNS};
        copy_rows(staged, task.start, shape.rows, width);
        task.start = staged;
    }
    task.out = (matrix){result, out.dtype, TILE_COLUMNS};
    multiply_any_tile(shape, &task);
    copy_rows(out, task.out, shape.rows, width);
}

void multiply_panel(matrix out, matrix addend, matrix left, panels right, int64_t rows, int64_t width, int64_t depth,
                    const upcoming *next) {
    tile_task task = {.right = right, .words = words_in(right.dtype, depth), .ahead = (const char *)right.words};
    tile_shape shape = {0, (int)ceil_div(width, LANES)};
    // Rows that lie a whole number of pages apart share a cache set, which cannot hold so many.
    const bool is_tall = 2 * shape.vectors <= TILE_VECTORS && left.stride * dtype_size(left.dtype) % 4096 != 0;
    if (next && next->bytes > 0 && task.words > 0) {
        task.ahead = next->data;
        task.ahead_step =
            min_i64(CACHE_LINE, next->bytes / (ceil_div(rows, is_tall ? TALL_ROWS : TILE_ROWS) * task.words));
    }
    for (int64_t row = 0; row < rows; row += shape.rows) {
        shape.rows = is_tall && rows - row >= TALL_ROWS ? TALL_ROWS : (int)next_tile_rows(rows - row);
        task.out = matrix_from(out, row, 0);
        task.start = matrix_from(addend, row, 0);
        task.left = matrix_from(left, row, 0);
        if (next) {
            int64_t following = row + shape.rows;
            prefetch_rows(task.out, shape.rows, width);
            prefetch_rows(matrix_from(addend, following, 0), min_i64(shape.rows, rows - following), width);
        }
        if (width % LANES == 0)
            multiply_any_tile(shape, &task);
        else
            multiply_ragged_tile(shape, width, task);
        task.ahead += task.words * task.ahead_step;
    }
}

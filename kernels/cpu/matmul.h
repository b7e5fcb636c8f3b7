// What the two ways to cut up a matrix product share.
#pragma once

#include "kernels/cpu/shares.h"
#include "kernels/cpu/tile.h"
#include "kernels/fusion.h"

// A matrix in which the elements of each row, or else those of each column, are adjacent.
typedef struct {
    const char *data;
    rille_dtype dtype;
    int64_t stride;
    bool by_rows;
} operand;

static inline operand operand_of(tensor t, int64_t batch) {
    if (!t)
        return (operand){0};
    bool by_rows = t->strides[2] == 1 || t->shape[2] == 1;
    return (operand){element_address(t, batch * t->strides[0]), t->dtype, t->strides[by_rows ? 1 : 2], by_rows};
}

static inline operand operand_from(operand m, int64_t row, int64_t column) {
    if (m.data)
        m.data += (m.by_rows ? row * m.stride + column : column * m.stride + row) * dtype_size(m.dtype);
    return m;
}

static inline lines lines_of(operand m, int64_t rows, int64_t columns) {
    return (lines){m.data, m.dtype, m.stride, m.by_rows ? rows : columns, m.by_rows ? columns : rows, NULL};
}

static inline void pack_right(panels to, operand b, int64_t depth, int64_t columns) {
    (b.by_rows ? pack_right_rows : pack_right_columns)(to, lines_of(b, depth, columns), 0);
}

// A block of the left operand where it lies, if the micro-kernel can read it there, and else packed into `spare`.
static inline matrix left_block(matrix spare, operand a, int64_t rows, int64_t depth) {
    if (a.by_rows && a.dtype == spare.dtype && depth % 2 == 0)
        return (matrix){(void *)a.data, a.dtype, a.stride};
    (a.by_rows ? pack_left_rows : pack_left_columns)(spare, lines_of(a, rows, depth));
    return spare;
}

static inline matrix matrix_of(tensor t, int64_t batch, int64_t column) {
    return t ? (matrix){element_address(t, batch * t->strides[0] + column), t->dtype, t->strides[1]} : (matrix){0};
}

// The matmul kernel for few rows, which it packs in place of b.
#define multiply_few_rows JOIN(RILLE_ISA, multiply_few_rows)
const char *multiply_few_rows(rille_context *context, const matmul_args *args, int threads);

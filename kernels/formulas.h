// Element-wise functions on one value. The reference uses them throughout; CPU bodies, where no vector form pays.
#pragma once

#include "kernels/element.h"

// gelu(x) = x · sigmoid(x · (GELU_LINEAR + GELU_CUBIC · x²)), which is the usual tanh form rewritten.
#define GELU_LINEAR 1.5957691216057308
#define GELU_CUBIC (GELU_LINEAR * 0.044715)

PORTABLE double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

// log(1 + exp(x)), in a form that neither overflows nor loses a small result.
PORTABLE double softplus(double x) {
    return fmax(x, 0.0) + log1p(exp(-fabs(x)));
}

PORTABLE double unary_formula(int64_t op, double x) {
    switch (op) {
    case OP_EXP:
        return exp(x);
    case OP_LOG:
        return log(x);
    case OP_LOG1P:
        return log1p(x);
    case OP_EXPM1:
        return expm1(x);
    case OP_SQRT:
        return sqrt(x);
    case OP_SIN:
        return sin(x);
    case OP_COS:
        return cos(x);
    case OP_TANH:
        return tanh(x);
    case OP_ERF:
        return erf(x);
    case OP_FLOOR:
        return floor(x);
    case OP_CEIL:
        return ceil(x);
    case OP_ROUND:
        return nearbyint(x);
    case OP_SIGMOID:
        return sigmoid(x);
    case OP_LOGSIGMOID:
        return -softplus(-x);
    case OP_SOFTPLUS:
        return softplus(x);
    case OP_SILU:
        return x * sigmoid(x);
    default: {
        double gate = sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
        return op == OP_GELU ? x * gate : gate + x * gate * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x);
    }
    }
}

PORTABLE float binary_formula(int64_t op, float a, float b) {
    switch (op) {
    case OP_ADD:
        return a + b;
    case OP_SUB:
        return a - b;
    case OP_MUL:
        return a * b;
    case OP_DIV:
        return a / b;
    case OP_POW:
        return powf(a, b);
    case OP_MAXIMUM:
        return a > b || isnan(a) ? a : b;
    case OP_MINIMUM:
        return a < b || isnan(a) ? a : b;
    default:
        return (float)(op == OP_EQ ? a == b : op == OP_NE ? a != b : op == OP_LT ? a < b : a <= b);
    }
}

// Arithmetic wraps around. Division and powers are floating only; the entry check sees to that.
PORTABLE int64_t integer_formula(int64_t op, int64_t a, int64_t b) {
    switch (op) {
    case OP_ADD:
        return (int64_t)((uint64_t)a + (uint64_t)b);
    case OP_SUB:
        return (int64_t)((uint64_t)a - (uint64_t)b);
    case OP_MUL:
        return (int64_t)((uint64_t)a * (uint64_t)b);
    case OP_MAXIMUM:
        return max_i64(a, b);
    case OP_MINIMUM:
        return min_i64(a, b);
    default:
        return op == OP_EQ ? a == b : op == OP_NE ? a != b : op == OP_LT ? a < b : a <= b;
    }
}

PORTABLE bool is_integer_binary(const binary_args *args) {
    return !is_floating(args->out->dtype) && !is_floating(args->a->dtype) && !is_floating(args->b->dtype);
}

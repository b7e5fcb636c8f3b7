// The functions of kernels/formulas.h in f32.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/formulas.h"

DEVICE float sigmoid_f32(float x) {
    return 1 / (1 + expf(-x));
}

DEVICE float softplus_f32(float x) {
    return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

template <int OP> DEVICE float unary_f32(float x) {
    switch (OP) {
    case OP_EXP:
        return expf(x);
    case OP_LOG:
        return logf(x);
    case OP_LOG1P:
        return log1pf(x);
    case OP_EXPM1:
        return expm1f(x);
    case OP_SQRT:
        return sqrtf(x);
    case OP_SIN:
        return sinf(x);
    case OP_COS:
        return cosf(x);
    case OP_TANH:
        return tanhf(x);
    case OP_ERF:
        return float(erf(double(x))); // rare enough to afford the CPU's precision
    case OP_FLOOR:
        return floorf(x);
    case OP_CEIL:
        return ceilf(x);
    case OP_ROUND:
        return rintf(x);
    case OP_SIGMOID:
        return sigmoid_f32(x);
    case OP_LOGSIGMOID:
        return -softplus_f32(-x);
    case OP_SOFTPLUS:
        return softplus_f32(x);
    case OP_SILU:
        return x * sigmoid_f32(x);
    default: {
        constexpr float linear = GELU_LINEAR, cubic = GELU_CUBIC;
        float gate = sigmoid_f32(x * fmaf(cubic, x * x, linear));
        return OP == OP_GELU ? x * gate : gate + x * gate * (1 - gate) * fmaf(3 * cubic, x * x, linear);
    }
    }
}

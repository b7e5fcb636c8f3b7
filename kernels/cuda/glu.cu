// The gated activations in the middle of an MLP. OP is the activation.
#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/packs.cuh"

namespace {

// A thread takes a pack of one row.
template <class T> struct Inputs {
    const T *gate, *up;
    int64_t rows, width, gate_stride, up_stride;

    Inputs(tensor gates, tensor ups)
        : gate(elements<T>(gates)), up(elements<T>(ups)), rows(gates->shape[0]), width(gates->shape[1]),
          gate_stride(gates->strides[0]), up_stride(ups->strides[0]) {}

    __host__ __device__ int64_t row_threads() const {
        return ceil_div(width, PACK);
    }

    struct Own {
        Pack<T> gates, ups;
        int64_t at, left; // in the contiguous tensors, and of the row
    };

    DEVICE Own own() const {
        int64_t row = grid_thread() / row_threads(), column = (grid_thread() - row * row_threads()) * PACK;
        int64_t left = width - column;
        return {load(gate + row * gate_stride + column, left), load(up + row * up_stride + column, left),
                row * width + column, left};
    }
};

template <class T> struct Gated {
    Inputs<T> in;
    T *y;
};

template <class T, int OP> __global__ void __launch_bounds__(THREADS) apply_gate(const __grid_constant__ Gated<T> p) {
    if (grid_thread() >= p.in.rows * p.in.row_threads())
        return;
    const auto [gates, ups, at, left] = p.in.own();
    float y[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++)
        y[i] = unary_f32<OP>(gates[i]) * ups[i];
    store(p.y + at, left, y);
}

template <class T> struct GatedBackward {
    Inputs<T> in;
    const T *dy;
    T *dgate, *dup;
};

template <int OP> DEVICE float slope(float x) {
    float open = sigmoid_f32(x);
    return OP == OP_GELU ? unary_f32<OP_GELU_SLOPE>(x) : open * fmaf(x, 1 - open, 1);
}

template <class T, int OP>
__global__ void __launch_bounds__(THREADS) apply_gate_backward(const __grid_constant__ GatedBackward<T> p) {
    if (grid_thread() >= p.in.rows * p.in.row_threads())
        return;
    const auto [gates, ups, at, left] = p.in.own();
    Pack<T> grads = load(p.dy + at, left);
    float dgate[PACK], dup[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++) {
        dgate[i] = grads[i] * ups[i] * slope<OP>(gates[i]);
        dup[i] = grads[i] * unary_f32<OP>(gates[i]);
    }
    store(p.dgate + at, left, dgate);
    store(p.dup + at, left, dup);
}

template <int OP> const char *forward(rille_context *context, const swiglu_args *args) {
    return with_float_type(args->y, [&](auto type) {
        using T = decltype(type);
        Gated<T> p = {{args->gate, args->up}, elements<T>(args->y)};
        return launch(context, apply_gate<T, OP>, thread_for_each(p.in.rows * p.in.row_threads()), p);
    });
}

template <int OP> const char *backward(rille_context *context, const swiglu_backward_args *args) {
    return with_float_type(args->dy, [&](auto type) {
        using T = decltype(type);
        GatedBackward<T> p = {
            {args->gate, args->up}, elements<T>(args->dy), elements<T>(args->dgate), elements<T>(args->dup)};
        return launch(context, apply_gate_backward<T, OP>, thread_for_each(p.in.rows * p.in.row_threads()), p);
    });
}

} // namespace

CUDA_BODY(swiglu) {
    return forward<OP_SILU>(context, args);
}

CUDA_BODY(swiglu_backward) {
    return backward<OP_SILU>(context, args);
}

CUDA_BODY(geglu) {
    return forward<OP_GELU>(context, args);
}

CUDA_BODY(geglu_backward) {
    return backward<OP_GELU>(context, args);
}

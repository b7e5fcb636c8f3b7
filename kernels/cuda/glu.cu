// The gated activations in the middle of an MLP. OP is the activation.
#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/packs.cuh"

namespace {

template <class T> struct Gated {
    const T *gate, *up;
    T *y;
    int64_t count;
};

template <class T, int OP> __global__ void __launch_bounds__(THREADS) apply_gate(const __grid_constant__ Gated<T> p) {
    int64_t at = grid_thread() * PACK, left = p.count - at;
    if (left <= 0)
        return;
    Pack<T> gates = load(p.gate + at, left), ups = load(p.up + at, left);
    float y[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++)
        y[i] = unary_f32<OP>(gates[i]) * ups[i];
    store(p.y + at, left, y);
}

template <class T> struct GatedBackward {
    const T *dy, *gate, *up;
    T *dgate, *dup;
    int64_t count;
};

template <int OP> DEVICE float slope(float x) {
    float open = sigmoid_f32(x);
    return OP == OP_GELU ? unary_f32<OP_GELU_SLOPE>(x) : open * fmaf(x, 1 - open, 1);
}

template <class T, int OP>
__global__ void __launch_bounds__(THREADS) apply_gate_backward(const __grid_constant__ GatedBackward<T> p) {
    int64_t at = grid_thread() * PACK, left = p.count - at;
    if (left <= 0)
        return;
    Pack<T> grads = load(p.dy + at, left), gates = load(p.gate + at, left), ups = load(p.up + at, left);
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
        Gated<T> p = {elements<T>(args->gate), elements<T>(args->up), elements<T>(args->y), args->y->count};
        return launch(context, apply_gate<T, OP>, thread_for_each(ceil_div(p.count, PACK)), p);
    });
}

template <int OP> const char *backward(rille_context *context, const swiglu_backward_args *args) {
    return with_float_type(args->dy, [&](auto type) {
        using T = decltype(type);
        GatedBackward<T> p = {elements<T>(args->dy),    elements<T>(args->gate), elements<T>(args->up),
                              elements<T>(args->dgate), elements<T>(args->dup),  args->dy->count};
        return launch(context, apply_gate_backward<T, OP>, thread_for_each(ceil_div(p.count, PACK)), p);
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

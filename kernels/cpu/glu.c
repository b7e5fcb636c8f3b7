// The gated activations in the middle of an MLP: y = gate · sigmoid(f(gate)) · up. For SwiGLU, f(x) is x.
#include "kernels/cpu/cpu.h"
#include "kernels/formulas.h"

// A sigmoid is one long chain of operations. The processor overlaps more of those if each loop has only a part of it.
enum { BLOCK_VECTORS = 32, BLOCK = BLOCK_VECTORS * LANES };

// Some elements of a row: where they start in the contiguous tensors, in the gates and in the ups.
typedef struct {
    int64_t count, first, first_gate, first_up;
    vec decays[BLOCK_VECTORS]; // e^-f(gate)
} block;

static int64_t block_count(tensor gates) {
    return gates->shape[0] * ceil_div(gates->shape[1], BLOCK);
}

ALWAYS_INLINE void start_block(block *b, bool is_gelu, const rille_view *gates, tensor ups, int64_t number) {
    const int64_t width = gates->shape[1], row = number / ceil_div(width, BLOCK);
    const int64_t column = number % ceil_div(width, BLOCK) * BLOCK, count = b->count = min_i64(BLOCK, width - column);
    b->first = row * width + column;
    b->first_gate = row * gates->strides[0] + column;
    b->first_up = row * ups->strides[0] + column;
    for (int64_t i = 0; i < count; i += LANES) {
        vec gate = vec_load(gates, b->first_gate + i, count - i);
        b->decays[i / LANES] =
            vec_exp(is_gelu ? -gate * ((float)GELU_LINEAR + (float)GELU_CUBIC * gate * gate) : -gate);
    }
}

ALWAYS_INLINE void block_forward(bool is_gelu, const swiglu_args *args, int64_t number) {
    const rille_view gates = *args->gate, ups = *args->up, y = *args->y;
    block b;
    start_block(&b, is_gelu, &gates, &ups, number);
    for (int64_t i = 0; i < b.count; i += LANES) {
        const int64_t left = b.count - i;
        vec gate = vec_load(&gates, b.first_gate + i, left), open = 1 / (1 + b.decays[i / LANES]);
        vec_store(&y, b.first + i, left, gate * open * vec_load(&ups, b.first_up + i, left));
    }
}

ALWAYS_INLINE void block_backward(bool is_gelu, const swiglu_backward_args *args, int64_t number) {
    const rille_view gates = *args->gate, ups = *args->up, dy = *args->dy, dgate = *args->dgate, dup = *args->dup;
    block b;
    start_block(&b, is_gelu, &gates, &ups, number);
    for (int64_t i = 0; i < b.count; i += LANES) {
        const int64_t at = b.first + i, left = b.count - i;
        vec gate = vec_load(&gates, b.first_gate + i, left), open = 1 / (1 + b.decays[i / LANES]);
        vec slope = is_gelu ? (float)GELU_LINEAR + (float)(3 * GELU_CUBIC) * gate * gate : vec_of(1);
        vec passed = vec_load(&dy, at, left) * open;
        vec_store(&dgate, at, left, passed * vec_load(&ups, b.first_up + i, left) * (1 + gate * (1 - open) * slope));
        vec_store(&dup, at, left, passed * gate);
    }
}

CPU_BODY(swiglu) {
#pragma omp parallel for num_threads(team_size(context, args->gate->count))
    for (int64_t number = 0; number < block_count(args->gate); number++)
        block_forward(false, args, number);
    return NULL;
}

CPU_BODY(swiglu_backward) {
#pragma omp parallel for num_threads(team_size(context, args->gate->count))
    for (int64_t number = 0; number < block_count(args->gate); number++)
        block_backward(false, args, number);
    return NULL;
}

CPU_BODY(geglu) {
#pragma omp parallel for num_threads(team_size(context, args->gate->count))
    for (int64_t number = 0; number < block_count(args->gate); number++)
        block_forward(true, args, number);
    return NULL;
}

CPU_BODY(geglu_backward) {
#pragma omp parallel for num_threads(team_size(context, args->gate->count))
    for (int64_t number = 0; number < block_count(args->gate); number++)
        block_backward(true, args, number);
    return NULL;
}

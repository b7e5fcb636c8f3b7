// The gated activations in the middle of an MLP: y = gate · sigmoid(f(gate)) · up. For SwiGLU, f(x) is x.
#include "kernels/cpu/cpu.h"
#include "kernels/formulas.h"

// A sigmoid is one long chain of operations. The processor overlaps more of those if each loop has only a part of it.
enum { BLOCK_VECTORS = 32, BLOCK = BLOCK_VECTORS * LANES };

// Some elements, with e^-f(gate) for each.
typedef struct {
    int64_t count;
    vec decays[BLOCK_VECTORS];
} block;

ALWAYS_INLINE void start_block(block *b, bool is_gelu, const rille_view *gates, int64_t first) {
    const int64_t count = b->count = min_i64(BLOCK, gates->count - first);
    for (int64_t i = 0; i < count; i += LANES) {
        vec gate = vec_load(gates, first + i, count - i);
        b->decays[i / LANES] =
            vec_exp(is_gelu ? -gate * ((float)GELU_LINEAR + (float)GELU_CUBIC * gate * gate) : -gate);
    }
}

ALWAYS_INLINE void block_forward(bool is_gelu, const swiglu_args *args, int64_t first) {
    const rille_view gates = *args->gate, ups = *args->up, y = *args->y;
    block b;
    start_block(&b, is_gelu, &gates, first);
    for (int64_t i = 0; i < b.count; i += LANES) {
        const int64_t at = first + i, left = b.count - i;
        vec open = 1 / (1 + b.decays[i / LANES]);
        vec_store(&y, at, left, vec_load(&gates, at, left) * open * vec_load(&ups, at, left));
    }
}

ALWAYS_INLINE void block_backward(bool is_gelu, const swiglu_backward_args *args, int64_t first) {
    const rille_view gates = *args->gate, ups = *args->up, dy = *args->dy, dgate = *args->dgate, dup = *args->dup;
    block b;
    start_block(&b, is_gelu, &gates, first);
    for (int64_t i = 0; i < b.count; i += LANES) {
        const int64_t at = first + i, left = b.count - i;
        vec gate = vec_load(&gates, at, left), open = 1 / (1 + b.decays[i / LANES]);
        vec slope = is_gelu ? (float)GELU_LINEAR + (float)(3 * GELU_CUBIC) * gate * gate : vec_of(1);
        vec passed = vec_load(&dy, at, left) * open;
        vec_store(&dgate, at, left, passed * vec_load(&ups, at, left) * (1 + gate * (1 - open) * slope));
        vec_store(&dup, at, left, passed * gate);
    }
}

CPU_BODY(swiglu) {
#pragma omp parallel for num_threads(team_size(context, args->gate->count))
    for (int64_t first = 0; first < args->gate->count; first += BLOCK)
        block_forward(false, args, first);
    return NULL;
}

CPU_BODY(swiglu_backward) {
#pragma omp parallel for num_threads(team_size(context, args->gate->count))
    for (int64_t first = 0; first < args->gate->count; first += BLOCK)
        block_backward(false, args, first);
    return NULL;
}

CPU_BODY(geglu) {
#pragma omp parallel for num_threads(team_size(context, args->gate->count))
    for (int64_t first = 0; first < args->gate->count; first += BLOCK)
        block_forward(true, args, first);
    return NULL;
}

CPU_BODY(geglu_backward) {
#pragma omp parallel for num_threads(team_size(context, args->gate->count))
    for (int64_t first = 0; first < args->gate->count; first += BLOCK)
        block_backward(true, args, first);
    return NULL;
}

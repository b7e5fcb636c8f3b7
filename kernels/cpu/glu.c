// The gated activations in the middle of an MLP.
#include "kernels/cpu/cpu.h"
#include "kernels/formulas.h"

CPU_BODY(swiglu) {
    int64_t count = args->y->count;
#pragma omp parallel for num_threads(team_size(context, count))
    for (int64_t i = 0; i < count; i += LANES) {
        vec gate = vec_load(args->gate, i, count - i);
        vec_store(args->y, i, count - i, gate * vec_sigmoid(gate) * vec_load(args->up, i, count - i));
    }
    return NULL;
}

CPU_BODY(swiglu_backward) {
    int64_t count = args->dy->count;
#pragma omp parallel for num_threads(team_size(context, count))
    for (int64_t i = 0; i < count; i += LANES) {
        vec gate = vec_load(args->gate, i, count - i), open = vec_sigmoid(gate);
        vec passed = vec_load(args->dy, i, count - i) * open;
        vec_store(args->dgate, i, count - i, passed * vec_load(args->up, i, count - i) * (1 + gate * (1 - open)));
        vec_store(args->dup, i, count - i, passed * gate);
    }
    return NULL;
}

// gelu(x) / x
ALWAYS_INLINE vec gelu_opening(vec x) {
    return vec_sigmoid(x * ((float)GELU_LINEAR + (float)GELU_CUBIC * x * x));
}

CPU_BODY(geglu) {
    int64_t count = args->y->count;
#pragma omp parallel for num_threads(team_size(context, count))
    for (int64_t i = 0; i < count; i += LANES) {
        vec gate = vec_load(args->gate, i, count - i);
        vec_store(args->y, i, count - i, gate * gelu_opening(gate) * vec_load(args->up, i, count - i));
    }
    return NULL;
}

CPU_BODY(geglu_backward) {
    int64_t count = args->dy->count;
#pragma omp parallel for num_threads(team_size(context, count))
    for (int64_t i = 0; i < count; i += LANES) {
        vec gate = vec_load(args->gate, i, count - i), open = gelu_opening(gate);
        vec slope = (float)GELU_LINEAR + (float)(3 * GELU_CUBIC) * gate * gate;
        vec passed = vec_load(args->dy, i, count - i) * open;
        vec_store(args->dgate, i, count - i,
                  passed * vec_load(args->up, i, count - i) * (1 + gate * (1 - open) * slope));
        vec_store(args->dup, i, count - i, passed * gate);
    }
    return NULL;
}

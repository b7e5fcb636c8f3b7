// The kernel table: one slot per kernel, filled once by the reference and once by each ISA.
#pragma once

#include <stdbool.h>

#include "kernels/signatures.h"

// clang-format off
#define EACH_KERNEL(X) \
    X(copy) X(unary) X(binary) X(gelu_backward) X(where) X(random) \
    X(reduce) X(gather) X(scatter) \
    X(matmul) X(int8_quantize) X(int8_rows) X(int8_matmul) \
    X(rms_norm) X(rms_norm_backward) X(layer_norm) X(layer_norm_backward) X(rope) X(rope_store) \
    X(swiglu) X(swiglu_backward) X(geglu) X(geglu_backward) \
    X(adaptive_norm) X(adaptive_norm_backward) X(gated_add) X(gated_add_backward) X(norm_rope) X(norm_rope_backward) \
    X(unfold) X(fold) \
    X(attention) X(attention_backward) \
    X(short_conv) X(short_conv_backward) X(delta_rule) X(delta_rule_backward) \
    X(route) X(route_backward) X(grouped_matmul) X(grouped_outer) \
    X(token_logprobs) X(token_logprobs_backward) X(divergence) X(divergence_backward) X(sample) \
    X(gae) X(flow_step) X(flow_step_backward) X(stochastic_round) X(join_master) X(adamw)
// clang-format on

#define KERNEL_SLOT(name) SLOT_##name,
enum { EACH_KERNEL(KERNEL_SLOT) KERNEL_COUNT };

#define JOIN_EXPANDED(set, name) set##_##name
#define JOIN(set, name) JOIN_EXPANDED(set, name)

// Opens the definition of SET_NAME, a rille_kernel_body. The block that follows sees `context` and typed `args`.
#define KERNEL_BODY(set, name)                                                                                         \
    static const char *name##_body(rille_context *context, const name##_args *args);                                   \
    const char *JOIN(set, name)(rille_context * context, const void *args) {                                           \
        return name##_body(context, args);                                                                             \
    }                                                                                                                  \
    static const char *name##_body(__attribute__((unused)) rille_context *context, const name##_args *args)

#define DECLARE_REFERENCE_BODY(name) const char *reference_##name(rille_context *, const void *);
EACH_KERNEL(DECLARE_REFERENCE_BODY)

#define NO_WORKSPACE "out of memory for its workspace"

typedef struct {
    const char *name;
    const rille_kernel_body *bodies; // by slot
    bool (*is_supported)(void);
} kernel_isa;

// The reference first, then the ISAs from slowest to fastest. Ends with a NULL name.
extern const kernel_isa kernel_isas[];

// The built-in kernels' entries, with the rules that their signatures cannot express. Bodies rely on both.
// The contents of a GPU's tensors are out of reach here, so its bodies look for those flaws themselves.
#include <stdio.h>

#include "ffi/kernels.h"
#include "kernels/flaws.h"
#include "kernels/formulas.h"
#include "kernels/fusion.h"
#include "kernels/int8.h"
#include "kernels/table.h"
#include "kernels/windows.h"

#define CHECK(name) KERNEL_BODY(check, name)

CHECK(binary) {
    bool needs_floats = args->op == OP_DIV || args->op == OP_POW;
    return needs_floats && is_integer_binary(args) ? "div and pow need a floating operand or result" : NULL;
}

static bool has_adjacent_lines(tensor t) {
    int last = t->rank - 1;
    return t->count == 0 || t->shape[last] == 1 || t->shape[last - 1] == 1 || t->strides[last] == 1 ||
           t->strides[last - 1] == 1;
}

static const char *check_lora(tensor low, tensor up, fused_layers layers) {
    if (!low != !up || (up && !has_adjacent_lines(up)))
        return "low needs up, with a stride of 1 along its rows or its columns";
    if (!up)
        return NULL;
    const int64_t rank = up->shape[up->rank - 2], last = layers.third ? layers.third : layers.second;
    bool are_in_order = layers.second >= 0 && (!layers.third || (0 < layers.second && layers.second < layers.third));
    if (!are_in_order || (layers.second | layers.third) % FUSION_STEP != 0 || (last && last >= last_size(up)))
        return "fused layers must start at rising multiples of 64, inside the result";
    if (last_size(low) != rank * (layer_at(layers, last) + 1) || (last && rank % 2 != 0))
        return "low must have up's rows for each fused layer, and several layers need an even rank";
    return NULL;
}

CHECK(matmul) {
    if (!has_adjacent_lines(args->a))
        return "a must have a stride of 1 along its rows or its columns";
    if (!has_adjacent_lines(args->b))
        return "b must have a stride of 1 along its rows or its columns";
    if (args->scale != 0 && (args->addend || args->low))
        return "scale goes with neither addend nor low";
    return check_lora(args->low, args->up, args->layers);
}

static const char *check_angles(tensor x, tensor cos) {
    return !cos || last_size(x) >= 2 * last_size(cos) ? NULL : "a head must be at least twice as wide as cos and sin";
}

CHECK(rope) {
    return check_angles(args->x, args->cos);
}

CHECK(rope_store) {
    return !args->cos != !args->sin ? "cos needs sin" : check_angles(args->q, args->cos);
}

static const char *check_pairs(tensor x) {
    return last_size(x) % 2 == 0 ? NULL : "a head must have an even width";
}

CHECK(norm_rope) {
    return check_pairs(args->x);
}

CHECK(norm_rope_backward) {
    return check_pairs(args->x);
}

CHECK(unfold) {
    if (args->stride < 1 || args->stride > INT16_MAX || args->padding < 0 || args->padding > INT16_MAX)
        return "the stride must be from 1, and the padding from 0, to 32767";
    window_grid grid = window_grid_of(args);
    if (grid.rows > grid.height + 2 * grid.padding || grid.columns > grid.width + 2 * grid.padding)
        return "a window must fit into a padded picture";
    bool are_inside =
        args->first >= 0 && args->first + grid.count <= args->pictures->shape[0] * grid.down * grid.across;
    return are_inside ? NULL : "the pictures do not have these windows";
}

// Without its sign a negative row is the largest, so one maximum finds a stray at either end.
static const char *check_key_rows(const attention_inputs *in, segment part) {
    if (!in->key_rows || part.keys == 0)
        return NULL;
    const uint32_t *rows = (const uint32_t *)in->key_rows->data + part.first_key;
    uint32_t largest = 0;
#pragma omp simd reduction(max : largest)
    for (int32_t key = 0; key < part.keys; key++)
        largest = rows[key] > largest ? rows[key] : largest;
    if (largest <= INT32_MAX && largest < in->k->shape[1])
        return NULL;
    static _Thread_local char message[80];
    snprintf(message, sizeof message, "key_rows holds %d, which is not from 0 to %lld", (int32_t)largest,
             (long long)in->k->shape[1] - 1);
    return message;
}

static const char *check_attention_inputs(const rille_context *context, const attention_inputs *in) {
    int64_t heads = in->q->shape[2], kv_heads = in->k->shape[2], count = in->segments->shape[0];
    if (kv_heads == 0 || heads % kv_heads != 0)
        return "the number of query heads must be a multiple of the number of key heads";
    if (in->window < 0 || (in->window > 0 && !in->causal))
        return "a window must be positive, and needs causal attention";
    if (count == 0 && in->q->shape[1] > 0)
        return flaw_text(FLAW_QUERIES_LEFT);
    segment_list list = segment_list_of(in);
    for (int64_t i = 0; i < count && !context->device; i++) {
        flaw found = segment_flaw(&list, i);
        const char *failure = found ? flaw_text(found) : check_key_rows(in, list.parts[i]);
        if (failure)
            return failure;
    }
    return NULL;
}

CHECK(attention) {
    return check_attention_inputs(context, &args->in);
}

CHECK(attention_backward) {
    return check_attention_inputs(context, &args->in);
}

static const char *check_branches(const rille_context *context, tensor branches, int64_t rows, int64_t slots) {
    for (int64_t i = 0; i < branches->shape[0] && !context->device; i++) {
        flaw found = branch_flaw(((const branch *)branches->data)[i], rows, slots);
        if (found)
            return flaw_text(found);
    }
    return NULL;
}

static const char *check_conv_inputs(const rille_context *context, const conv_inputs *in) {
    if (in->tails->shape[1] != in->weight->shape[1] - 1)
        return "a tail must have one row fewer than the weight has taps";
    return check_branches(context, in->branches, in->x->shape[0], in->tails->shape[0]);
}

CHECK(short_conv) {
    return check_conv_inputs(context, &args->in);
}

CHECK(short_conv_backward) {
    return check_conv_inputs(context, &args->in);
}

static const char *check_delta_inputs(const rille_context *context, const delta_inputs *in) {
    if (in->k->shape[1] == 0 || in->v->shape[1] % in->k->shape[1] != 0)
        return "the number of value heads must be a multiple of the number of key heads";
    return check_branches(context, in->branches, in->v->shape[0], in->states->shape[0]);
}

CHECK(delta_rule) {
    return check_delta_inputs(context, &args->in);
}

CHECK(delta_rule_backward) {
    return check_delta_inputs(context, &args->in);
}

CHECK(route) {
    return args->experts->shape[1] <= args->logits->shape[1] ? NULL : "there are more picks than experts";
}

static const char *check_picks(tensor x, tensor experts) {
    bool are_even = x->shape[0] == 0 ? experts->count == 0 : experts->count % x->shape[0] == 0;
    return are_even ? NULL : "each row of x must have equally many experts";
}

CHECK(grouped_matmul) {
    if (!has_adjacent_lines(args->weights))
        return "each weight must have a stride of 1 along its rows or its columns";
    return check_picks(args->x, args->experts);
}

CHECK(grouped_outer) {
    return check_picks(args->x, args->experts);
}

static const char *check_codes(tensor codes, int64_t outputs, int64_t inputs) {
    if (codes->shape[codes->rank - 2] != round_up(outputs, INT8_BLOCK) ||
        last_size(codes) != round_up(inputs, INT8_BLOCK))
        return "codes must have the matrix's sizes, rounded up to multiples of 64";
    return (uintptr_t)codes->data % 64 ? "codes must start at a multiple of 64 bytes" : NULL;
}

CHECK(int8_quantize) {
    return check_codes(args->codes, args->weight->shape[0], args->weight->shape[1]);
}

CHECK(int8_rows) {
    return check_codes(args->codes, args->codes->shape[0], last_size(args->out));
}

CHECK(int8_matmul) {
    const char *failure = check_lora(args->low, args->up, args->layers);
    if (failure || (args->up && args->experts))
        return failure ? failure : "low and up do not go with experts";
    if (!args->experts && (args->codes->shape[0] != 1 || args->x->shape[0] != args->out->shape[0]))
        return "without experts, there must be one matrix, and a row of x for each row of out";
    failure = args->experts ? check_picks(args->x, args->experts) : NULL;
    tensor of_outputs = args->backward ? args->x : args->out, of_inputs = args->backward ? args->out : args->x;
    return failure ? failure : check_codes(args->codes, last_size(of_outputs), last_size(of_inputs));
}

CHECK(gae) {
    int64_t sequences = args->cu_seqlens->count - 1;
    if (sequences < 0 || (sequences == 0 && args->rewards->count > 0))
        return flaw_text(FLAW_OFFSET_ENDS);
    for (int64_t i = 0; i <= sequences && !context->device; i++) {
        flaw found = offset_flaw(args->cu_seqlens->data, i, sequences, args->rewards->count);
        if (found)
            return flaw_text(found);
    }
    if (args->bootstrap->count != sequences)
        return "bootstrap must have one flag for each sequence";
    return args->values->count == args->rewards->count + sequences
               ? NULL
               : "each sequence must have one more value than rewards";
}

static const char *check_keys(const rounding_keys *keys) {
    return keys->skipped < 0 || keys->run < 0 || keys->gap < 0 ? "skipped, run and gap must not be negative" : NULL;
}

CHECK(stochastic_round) {
    return check_keys(&args->keys);
}

CHECK(join_master) {
    return check_keys(&args->keys);
}

CHECK(adamw) {
    if (!args->remainder != (args->weight->dtype == RILLE_F32))
        return "a bf16 weight needs its remainder, and an f32 one has none";
    return check_keys(&args->keys);
}

static const rille_kernel_body checks[KERNEL_COUNT] = {
    [SLOT_binary] = check_binary,
    [SLOT_matmul] = check_matmul,
    [SLOT_int8_quantize] = check_int8_quantize,
    [SLOT_int8_rows] = check_int8_rows,
    [SLOT_int8_matmul] = check_int8_matmul,
    [SLOT_rope] = check_rope,
    [SLOT_rope_store] = check_rope_store,
    [SLOT_norm_rope] = check_norm_rope,
    [SLOT_norm_rope_backward] = check_norm_rope_backward,
    [SLOT_unfold] = check_unfold,
    [SLOT_fold] = check_unfold,
    [SLOT_attention] = check_attention,
    [SLOT_attention_backward] = check_attention_backward,
    [SLOT_short_conv] = check_short_conv,
    [SLOT_short_conv_backward] = check_short_conv_backward,
    [SLOT_delta_rule] = check_delta_rule,
    [SLOT_delta_rule_backward] = check_delta_rule_backward,
    [SLOT_route] = check_route,
    [SLOT_grouped_matmul] = check_grouped_matmul,
    [SLOT_grouped_outer] = check_grouped_outer,
    [SLOT_gae] = check_gae,
    [SLOT_stochastic_round] = check_stochastic_round,
    [SLOT_join_master] = check_join_master,
    [SLOT_adamw] = check_adamw,
};

#define ENTRY(name) {#name, name##_signature, sizeof(name##_args) / sizeof(rille_argument)},
static const rille_builtin_kernel entries[] = {EACH_KERNEL(ENTRY)};

const rille_builtin_kernel *rille_builtin_kernel_at(int slot) {
    return slot < KERNEL_COUNT ? &entries[slot] : NULL;
}

rille_kernel_body rille_builtin_kernel_check(int slot) {
    return checks[slot];
}

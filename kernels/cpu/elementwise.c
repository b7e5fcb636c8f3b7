#include "kernels/cpu/runs.h"
#include "kernels/formulas.h"
#include "kernels/philox.h"

static void copy_run(__attribute__((unused)) const void *args, const run *operands, int64_t count) {
    const run out = operands[0], x = operands[1];
    if (out.t->dtype == x.t->dtype && out.step == 1 && x.step == 1) {
        memmove(element_address(out.t, out.first), element_address(x.t, x.first),
                (size_t)(count * dtype_size(x.t->dtype)));
    } else if (out.t->dtype == RILLE_F32 && out.step == 1 && x.step == 0) {
        float *to = element_address(out.t, out.first), value = (float)get(x.t, x.first);
        for (int64_t i = 0; i < count; i++)
            to[i] = value;
    } else if (is_floating(out.t->dtype)) {
        for (int64_t i = 0; i < count; i += LANES)
            run_store(&out, i, count - i, run_load(&x, i, count - i));
    } else {
        for (int64_t i = 0; i < count; i++)
            copy_element(out.t, run_offset(&out, i), x.t, run_offset(&x, i));
    }
}

CPU_BODY(copy) {
    for_each_run(context, (tensor[]){args->out, args->x}, 2, copy_run, args);
    return NULL;
}

// Near 0, 1 - e^(-2|x|) would cancel, so the Taylor series takes over.
static vec vec_tanh(vec x) {
    const vec_bits sign = (vec_bits)x & 0x80000000U;
    const vec size = (vec)((vec_bits)x ^ sign), square = x * x, decay = vec_exp_of_negative(-2 * size);
    vec series = vec_of(62.0F / 2835);
    series = vec_fma(series, square, vec_of(-17.0F / 315));
    series = vec_fma(series, square, vec_of(2.0F / 15));
    series = vec_fma(series, square, vec_of(-1.0F / 3));
    series = vec_fma(series * square, size, size);
    return (vec)((vec_bits)vec_select(size < 0.25F, series, (1 - decay) / (1 + decay)) | sign);
}

ALWAYS_INLINE vec unary_vector(int64_t op, vec x) {
    switch (op) {
    case OP_EXP:
        return vec_exp(x);
    case OP_SQRT:
        return vec_sqrt(x);
    case OP_TANH:
        return vec_tanh(x);
    case OP_SIGMOID:
        return vec_sigmoid(x);
    case OP_SILU:
        return x * vec_sigmoid(x);
    case OP_GELU:
    case OP_GELU_SLOPE: {
        const float linear = (float)GELU_LINEAR, cubic = (float)GELU_CUBIC;
        vec gate = vec_sigmoid(x * (linear + cubic * x * x));
        return op == OP_GELU ? x * gate : gate + x * gate * (1 - gate) * (linear + 3 * cubic * x * x);
    }
    default:
        for (int lane = 0; lane < LANES; lane++)
            x[lane] = (float)unary_formula(op, x[lane]);
        return x;
    }
}

static void unary_run(const void *args, const run *operands, int64_t count) {
    int64_t op = ((const unary_args *)args)->op;
    const rille_view y = *operands[0].t, x = *operands[1].t;
    // The one that whole activations go through gets a loop without choices.
    if (op == OP_GELU && operands[0].step == 1 && operands[1].step == 1) {
        for (int64_t i = 0; i < count; i += LANES)
            vec_store(&y, operands[0].first + i, count - i,
                      unary_vector(OP_GELU, vec_load(&x, operands[1].first + i, count - i)));
        return;
    }
    for (int64_t i = 0; i < count; i += LANES)
        run_store(&operands[0], i, count - i, unary_vector(op, run_load(&operands[1], i, count - i)));
}

CPU_BODY(unary) {
    for_each_run(context, (tensor[]){args->y, args->x}, 2, unary_run, args);
    return NULL;
}

CPU_BODY(gelu_backward) {
    const rille_view dy = *args->dy, x = *args->x, dx = *args->dx;
#pragma omp parallel for num_threads(team_size(context, x.count)) firstprivate(dy, x, dx)
    for (int64_t i = 0; i < x.count; i += LANES) {
        int64_t left = x.count - i;
        vec_store(&dx, i, left, vec_load(&dy, i, left) * unary_vector(OP_GELU_SLOPE, vec_load(&x, i, left)));
    }
    return NULL;
}

ALWAYS_INLINE vec binary_vector(int64_t op, vec a, vec b) {
    switch (op) {
    case OP_ADD:
        return a + b;
    case OP_SUB:
        return a - b;
    case OP_MUL:
        return a * b;
    case OP_DIV:
        return a / b;
    case OP_MAXIMUM:
        return vec_select((a > b) | vec_is_nan(a), a, b);
    case OP_MINIMUM:
        return vec_select((a < b) | vec_is_nan(a), a, b);
    case OP_POW: {
        vec power = a;
        for (int lane = 0; lane < LANES; lane++)
            power[lane] = powf(a[lane], b[lane]);
        return power;
    }
    default: {
        vec_mask holds = op == OP_EQ ? a == b : op == OP_NE ? a != b : op == OP_LT ? a < b : a <= b;
        return vec_select(holds, vec_of(1), vec_of(0));
    }
    }
}

ALWAYS_INLINE float binary_scalar(int64_t op, float a, float b) {
    if (op == OP_MAXIMUM || op == OP_MINIMUM)
        return (op == OP_MAXIMUM ? a > b : a < b) || isnan(a) ? a : b;
    return op == OP_ADD ? a + b : op == OP_SUB ? a - b : op == OP_MUL ? a * b : a / b;
}

// With `op` as a constant, and no choice of dtype in the loops. These ops round alike in vectors and in scalars.
ALWAYS_INLINE void binary_f32_run(int64_t op, const run *operands, int64_t count) {
    float *out = (float *)operands[0].t->data + operands[0].first;
    const float *a = (const float *)operands[1].t->data + operands[1].first;
    const float *b = (const float *)operands[2].t->data + operands[2].first;
    const int64_t out_step = operands[0].step, a_step = operands[1].step, b_step = operands[2].step;
    int64_t i = 0;
    if (out_step == 1 && a_step == 1 && b_step == 1) {
        for (; i + LANES <= count; i += LANES)
            vec_write(out + i, binary_vector(op, vec_read(a + i), vec_read(b + i)));
    } else if (out_step == 1 && a_step <= 1 && b_step <= 1) {
        for (; i + LANES <= count; i += LANES) {
            vec left = a_step ? vec_read(a + i) : vec_of(*a), right = b_step ? vec_read(b + i) : vec_of(*b);
            vec_write(out + i, binary_vector(op, left, right));
        }
    }
    for (; i < count; i++)
        out[i * out_step] = binary_scalar(op, a[i * a_step], b[i * b_step]);
}

static void binary_run(const void *args, const run *operands, int64_t count) {
    const run out = operands[0], a = operands[1], b = operands[2];
    int64_t op = ((const binary_args *)args)->op;
    if (out.t->dtype == RILLE_F32 && a.t->dtype == RILLE_F32 && b.t->dtype == RILLE_F32) {
        UNROLLED for (int constant = OP_ADD; constant <= OP_MINIMUM; constant++) {
            if (op == constant && constant != OP_POW) {
                binary_f32_run(constant, operands, count);
                return;
            }
        }
    }
    if (is_integer_binary(args)) {
        for (int64_t i = 0; i < count; i++) {
            int64_t left = get_integer(a.t, run_offset(&a, i)), right = get_integer(b.t, run_offset(&b, i));
            set_integer(out.t, run_offset(&out, i), integer_formula(op, left, right));
        }
        return;
    }
    for (int64_t i = 0; i < count; i += LANES)
        run_store(&out, i, count - i, binary_vector(op, run_load(&a, i, count - i), run_load(&b, i, count - i)));
}

CPU_BODY(binary) {
    for_each_run(context, (tensor[]){args->out, args->a, args->b}, 3, binary_run, args);
    return NULL;
}

static void where_run(__attribute__((unused)) const void *args, const run *operands, int64_t count) {
    const run y = operands[0], condition = operands[1], a = operands[2], b = operands[3];
    if (!is_floating(y.t->dtype)) {
        for (int64_t i = 0; i < count; i++) {
            const run *chosen = get_integer(condition.t, run_offset(&condition, i)) ? &a : &b;
            copy_element(y.t, run_offset(&y, i), chosen->t, run_offset(chosen, i));
        }
        return;
    }
    for (int64_t i = 0; i < count; i += LANES) {
        vec_mask holds = run_load(&condition, i, count - i) != 0;
        run_store(&y, i, count - i, vec_select(holds, run_load(&a, i, count - i), run_load(&b, i, count - i)));
    }
}

CPU_BODY(where) {
    for_each_run(context, (tensor[]){args->y, args->condition, args->a, args->b}, 4, where_run, args);
    return NULL;
}

// Scalar on purpose: every ISA then starts from the same random weights.
CPU_BODY(random) {
#pragma omp parallel for num_threads(team_size(context, 32 * args->out->count))
    for (int64_t i = 0; i < args->out->count; i++)
        set(args->out, i, random_element(args, args->out->dtype, i));
    return NULL;
}

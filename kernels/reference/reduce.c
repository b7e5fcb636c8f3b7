#include "kernels/formulas.h"
#include "kernels/reference/reference.h"

// The elements that fold into one result.
typedef struct {
    tensor x;
    int64_t first, step, count;
} fiber;

static void store_sum(const reduce_args *args, int64_t at, fiber f) {
    bool exact = !is_floating(f.x->dtype) && !is_floating(args->out->dtype);
    double sum = 0;
    int64_t integer_sum = 0;
    for (int64_t r = 0; r < f.count; r++) {
        int64_t offset = f.first + r * f.step;
        if (exact) {
            int64_t value = get_integer(f.x, offset);
            int64_t term = args->op == OP_SUM ? value : integer_formula(OP_MUL, value, value);
            integer_sum = integer_formula(OP_ADD, integer_sum, term);
        } else {
            double value = get(f.x, offset);
            sum += args->op == OP_SUM ? value : value * value;
        }
    }
    if (exact)
        set_integer(args->out, at, integer_sum);
    else
        set(args->out, at, sum);
}

static bool beats(tensor x, int64_t offset, int64_t best_offset, bool largest) {
    if (!is_floating(x->dtype)) {
        int64_t value = get_integer(x, offset), best = get_integer(x, best_offset);
        return largest ? value > best : value < best;
    }
    double value = get(x, offset), best = get(x, best_offset);
    return !isnan(best) && (isnan(value) || (largest ? value > best : value < best));
}

static void store_extreme(const reduce_args *args, int64_t at, fiber f) {
    bool largest = args->op == OP_MAX || args->op == OP_ARGMAX;
    int64_t best = 0;
    for (int64_t r = 1; r < f.count; r++) {
        if (beats(f.x, f.first + r * f.step, f.first + best * f.step, largest))
            best = r;
    }
    if (args->op == OP_ARGMAX || args->op == OP_ARGMIN)
        set(args->out, at, (double)best);
    else if (f.count == 0)
        set(args->out, at, largest ? -INFINITY : INFINITY);
    else
        copy_element(args->out, at, f.x, f.first + best * f.step);
}

REFERENCE(reduce) {
    int64_t length = args->x->shape[1], inner = args->x->shape[2];
    for (int64_t at = 0; at < args->out->count; at++) {
        fiber f = {args->x, at / inner * length * inner + at % inner, inner, length};
        if (args->op == OP_SUM || args->op == OP_SUM_SQUARES)
            store_sum(args, at, f);
        else
            store_extreme(args, at, f);
    }
    return NULL;
}

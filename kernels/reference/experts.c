#include "kernels/reference/reference.h"

static bool is_picked(tensor experts, int64_t row, int64_t picks, int64_t expert) {
    for (int64_t pick = 0; pick < picks; pick++) {
        if (get_integer(experts, row * last_size(experts) + pick) == expert)
            return true;
    }
    return false;
}

// An expert's weight, had it been picked.
static double probability(const route_args *args, int64_t row, int64_t expert) {
    int64_t count = last_size(args->logits);
    double largest = -INFINITY, total = 0;
    for (int64_t other = 0; other < count; other++)
        largest = fmax(largest, get(args->logits, row * count + other));
    for (int64_t other = 0; other < count; other++) {
        if (!args->normalize || is_picked(args->experts, row, last_size(args->experts), other))
            total += exp(get(args->logits, row * count + other) - largest);
    }
    return exp(get(args->logits, row * count + expert) - largest) / total;
}

REFERENCE(route) {
    int64_t count = last_size(args->logits), picks = last_size(args->experts);
    for (int64_t row = 0; row < args->logits->shape[0]; row++) {
        for (int64_t pick = 0; pick < picks; pick++) {
            int64_t best = -1;
            for (int64_t expert = 0; expert < count; expert++) {
                if (!is_picked(args->experts, row, pick, expert) &&
                    (best < 0 || get(args->logits, row * count + expert) > get(args->logits, row * count + best)))
                    best = expert;
            }
            set_integer(args->experts, row * picks + pick, best);
        }
        for (int64_t at = row * picks; at < (row + 1) * picks; at++)
            set(args->weights, at, probability(args, row, get_integer(args->experts, at)));
    }
    return NULL;
}

REFERENCE(route_backward) {
    const route_args *forward = &args->forward;
    int64_t count = last_size(forward->logits), picks = last_size(forward->experts);
    for (int64_t i = 0; i < args->dlogits->count; i++) {
        int64_t row = i / count, expert = i % count;
        bool counts = !forward->normalize || is_picked(forward->experts, row, picks, expert);
        double own = counts ? probability(forward, row, expert) : 0, grad = 0;
        for (int64_t at = row * picks; at < (row + 1) * picks; at++) {
            double slope = (get_integer(forward->experts, at) == expert) - own;
            grad += get(args->dweights, at) * get(forward->weights, at) * slope;
        }
        set(args->dlogits, i, grad);
    }
    return NULL;
}

REFERENCE(grouped_matmul) {
    const int64_t *strides = args->weights->strides, depth = last_size(args->x), columns = last_size(args->y);
    for (int64_t i = 0; i < args->y->count; i++) {
        int64_t pick = i / columns, row = pick / (args->experts->count / args->x->shape[0]);
        int64_t column = get_integer(args->experts, pick) * strides[0] + i % columns * strides[2];
        double sum = 0;
        for (int64_t k = 0; k < depth; k++)
            sum += get(args->x, row * depth + k) * get(args->weights, column + k * strides[1]);
        set(args->y, i, sum);
    }
    return NULL;
}

REFERENCE(grouped_outer) {
    int64_t inputs = last_size(args->x), outputs = last_size(args->dy);
    for (int64_t i = 0; i < args->dweights->count; i++) {
        double sum = get(args->dweights, i);
        for (int64_t pick = 0; pick < args->experts->count; pick++) {
            int64_t row = pick / (args->experts->count / args->x->shape[0]);
            if (get_integer(args->experts, pick) == i / inputs / outputs)
                sum += get(args->dy, pick * outputs + i / inputs % outputs) * get(args->x, row * inputs + i % inputs);
        }
        set(args->dweights, i, sum);
    }
    return NULL;
}

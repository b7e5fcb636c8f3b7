#include "kernels/cpu/cpu.h"

ALWAYS_INLINE vec neighbours(vec value) {
    typedef uint64_t vec_pairs __attribute__((vector_size(LANES * 4)));
    return (vec)((vec_pairs)value << 32 | (vec_pairs)value >> 32);
}

// The tables of one token.
typedef struct {
    const float *cos, *sin;
} angles;

static angles angles_of(tensor cos, tensor sin, int64_t token) {
    int64_t first = token % cos->shape[0] * cos->shape[1];
    return (angles){(const float *)cos->data + first, (const float *)sin->data + first};
}

ALWAYS_INLINE vec load_f32(const float *from, int64_t left) {
    return vec_load_as(RILLE_F32, from, 0, left);
}

static void turn_head(const norm_rope_args *args, angles by, int64_t row) {
    const rille_view x = *args->x, weight = *args->weight, y = *args->y;
    int64_t width = weight.count, first = row * width;
    vec squares = vec_of(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec value = vec_load(&x, first + i, width - i);
        squares = vec_fma(value, value, squares);
    }
    float rstd = 1 / sqrtf(vec_sum(squares) / (float)width + (float)args->eps);
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        vec scaled = vec_load(&x, first + i, left) * vec_load(&weight, i, left);
        vec turned = vec_fma(scaled, load_f32(by.cos + i, left), neighbours(scaled) * load_f32(by.sin + i, left));
        vec_store(&y, first + i, left, turned * rstd);
    }
    ((float *)args->rstd->data)[row] = rstd;
}

CPU_BODY(norm_rope) {
    int64_t heads = args->x->shape[2];
#pragma omp parallel for num_threads(team_size(context, args->x->count))
    for (int64_t token = 0; token < args->x->shape[0] * args->x->shape[1]; token++) {
        const angles by = angles_of(args->cos, args->sin, token);
        for (int64_t head = 0; head < heads; head++)
            turn_head(args, by, token * heads + head);
    }
    return NULL;
}

ALWAYS_INLINE vec turned_back(vec dy, angles by, int64_t i, int64_t left) {
    return vec_fma(dy, load_f32(by.cos + i, left), neighbours(dy * load_f32(by.sin + i, left)));
}

static void head_backward(const norm_rope_backward_args *args, angles by, int64_t row, float *dweight) {
    const rille_view dy = *args->dy, x = *args->x, weight = *args->weight, dx = *args->dx;
    int64_t width = weight.count, first = row * width;
    float rstd = ((const float *)args->rstd->data)[row];
    vec product = vec_of(0);
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        vec term = turned_back(vec_load(&dy, first + i, left), by, i, left) * (vec_load(&x, first + i, left) * rstd);
        product = vec_fma(term, vec_load(&weight, i, left), product);
        vec_store_as(RILLE_F32, dweight, i, left, load_f32(dweight + i, left) + term);
    }
    float along_x = vec_sum(product) / (float)width * rstd;
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        vec grad = turned_back(vec_load(&dy, first + i, left), by, i, left) * vec_load(&weight, i, left);
        vec_store(&dx, first + i, left, (grad - vec_load(&x, first + i, left) * along_x) * rstd);
    }
}

CPU_BODY(norm_rope_backward) {
    int64_t heads = args->x->shape[2], width = args->x->shape[3];
#pragma omp parallel for num_threads(team_size(context, args->x->count))
    for (int64_t token = 0; token < args->x->shape[0] * args->x->shape[1]; token++) {
        const angles by = angles_of(args->cos, args->sin, token);
        float *dweight = (float *)args->dweights->data + token * width;
        memset(dweight, 0, (size_t)width * sizeof *dweight);
        for (int64_t head = 0; head < heads; head++)
            head_backward(args, by, token * heads + head, dweight);
    }
    return NULL;
}

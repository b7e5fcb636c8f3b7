// Divergences between a student's distribution p and a teacher's q. Both go through the same arithmetic, so equal rows
// give exact zeros.
#include "kernels/cpu/logits.h"

typedef struct {
    const float *student, *teacher;
    int64_t size;
    float coldness;
    divergence_statistics known;
} row_pair;

// Less each row's largest logit, over the temperature.
ALWAYS_INLINE vec scaled_student(const row_pair *r, int64_t at) {
    return scaled_logits(r->student, at, r->size, r->known.student_largest, r->coldness);
}

ALWAYS_INLINE vec scaled_teacher(const row_pair *r, int64_t at) {
    return scaled_logits(r->teacher, at, r->size, r->known.teacher_largest, r->coldness);
}

// log(x) for x in (0, 1]. Near 1 it reads `less_one`, which is x - 1 without the rounding of x.
ALWAYS_INLINE vec log_of_fraction(vec x, vec less_one) {
    // x = 2^n f, with f from √½ to √2. Then log f = 2 atanh(s), where s = (f - 1) / (f + 1).
    const vec_mask n = ((vec_mask)x - (vec_mask)vec_of((float)M_SQRT1_2)) >> 23;
    const vec rest = vec_select(n == 0, less_one, (vec)((vec_bits)x - ((vec_bits)n << 23)) - 1);
    const vec s = rest / (rest + 2), square = s * s;
    vec series = vec_of(2.0F / 9);
    series = vec_fma(series, square, vec_of(2.0F / 7));
    series = vec_fma(series, square, vec_of(2.0F / 5));
    series = vec_fma(series, square, vec_of(2.0F / 3));
    series = vec_fma(series, square, vec_of(2));
    return vec_fma(__builtin_convertvector(n, vec), vec_of((float)M_LN2), series * s);
}

// log(p / m) and log(q / m), for the mixture m.
typedef struct {
    vec student, teacher;
} log_ratios;

// From log(p / q). It takes m relative to the larger of p and q, so that nothing overflows.
ALWAYS_INLINE log_ratios against_mixture(vec gap, double beta) {
    const vec of_student = vec_of((float)(1 - beta)), of_teacher = vec_of((float)beta);
    const vec_mask student_leads = gap > 0;
    const vec of_larger = vec_select(student_leads, of_student, of_teacher);
    const vec of_smaller = vec_select(student_leads, of_teacher, of_student);
    const vec behind = vec_select(student_leads, -gap, gap), ratio = vec_exp_of_negative(behind);
    const vec ahead = -log_of_fraction(vec_fma(of_smaller, ratio, of_larger), of_smaller * (ratio - 1));
    return (log_ratios){vec_select(student_leads, ahead, behind + ahead),
                        vec_select(student_leads, behind + ahead, ahead)};
}

// The KL divergences from the student and from the teacher.
typedef struct {
    double student, teacher;
} kl_pair;

// Of each from the other. The same pass completes the row's scales.
static kl_pair kl_between(row_pair *r) {
    double p_total = 0, q_total = 0, p_weighted = 0, q_weighted = 0;
    for (int64_t block = 0; block < r->size; block += SUM_BLOCK) {
        vec p_sum = vec_of(0), q_sum = vec_of(0), p_gaps = vec_of(0), q_gaps = vec_of(0);
        for (int64_t at = block; at < min_i64(r->size, block + SUM_BLOCK); at += LANES) {
            vec student = scaled_student(r, at), teacher = scaled_teacher(r, at), gap = student - teacher;
            vec p = vec_exp_of_negative(student), q = vec_exp_of_negative(teacher);
            p_sum += p;
            q_sum += q;
            p_gaps = vec_fma(p, gap, p_gaps);
            q_gaps = vec_fma(q, gap, q_gaps);
        }
        p_total += vec_sum(p_sum);
        q_total += vec_sum(q_sum);
        p_weighted += vec_sum(p_gaps);
        q_weighted += vec_sum(q_gaps);
    }
    r->known.student_logprob = (float)-log(p_total);
    r->known.teacher_logprob = (float)-log(q_total);
    double offset = log(p_total / q_total);
    return (kl_pair){p_weighted / p_total - offset, offset - q_weighted / q_total};
}

static kl_pair kl_to_mixture(const row_pair *r, double beta) {
    kl_pair total = {0, 0};
    for (int64_t block = 0; block < r->size; block += SUM_BLOCK) {
        vec p_terms = vec_of(0), q_terms = vec_of(0);
        for (int64_t at = block; at < min_i64(r->size, block + SUM_BLOCK); at += LANES) {
            vec student = scaled_student(r, at) + r->known.student_logprob;
            vec teacher = scaled_teacher(r, at) + r->known.teacher_logprob;
            log_ratios ratios = against_mixture(student - teacher, beta);
            p_terms = vec_fma(vec_exp_of_negative(student), ratios.student, p_terms);
            q_terms = vec_fma(vec_exp_of_negative(teacher), ratios.teacher, q_terms);
        }
        total.student += vec_sum(p_terms);
        total.teacher += vec_sum(q_terms);
    }
    return total;
}

static row_pair rows_of(tensor student, tensor teacher, int64_t row, double temperature) {
    return (row_pair){.student = element_address(student, row * student->strides[0]),
                      .teacher = element_address(teacher, row * teacher->strides[0]),
                      .size = student->shape[1],
                      .coldness = (float)(1 / temperature)};
}

CPU_BODY(divergence) {
    const double beta = args->beta;
    divergence_statistics *statistics = args->statistics->data;
#pragma omp parallel for num_threads(team_size(context, args->student->count))
    for (int64_t row = 0; row < args->kl->count; row++) {
        row_pair r = rows_of(args->student, args->teacher, row, args->temperature);
        r.known.student_largest = largest_logit(r.student, r.size);
        r.known.teacher_largest = largest_logit(r.teacher, r.size);
        kl_pair kl = kl_between(&r);
        set(args->kl, row, kl.student);
        if (beta == 0) {
            set(args->divergence, row, kl.teacher);
        } else if (beta == 1) {
            set(args->divergence, row, kl.student);
            r.known.mean_log_ratio = (float)kl.student;
        } else {
            kl = kl_to_mixture(&r, beta);
            set(args->divergence, row, beta * kl.teacher + (1 - beta) * kl.student);
            r.known.mean_log_ratio = (float)kl.student;
        }
        statistics[row] = r.known;
    }
    return NULL;
}

CPU_BODY(divergence_backward) {
    const double beta = args->beta, share = beta == 1 ? 1 : 1 - beta;
    const divergence_statistics *statistics = args->statistics->data;
#pragma omp parallel for num_threads(team_size(context, args->student->count))
    for (int64_t row = 0; row < args->ddivergence->count; row++) {
        row_pair r = rows_of(args->student, args->teacher, row, args->temperature);
        r.known = statistics[row];
        const float factor = (float)(get(args->ddivergence, row) * share / args->temperature);
        const rille_view dstudent = *args->dstudent;
        for (int64_t at = 0; at < r.size; at += LANES) {
            vec student = scaled_student(&r, at) + r.known.student_logprob;
            vec teacher = scaled_teacher(&r, at) + r.known.teacher_logprob;
            vec slope = vec_exp_of_negative(student), gap = student - teacher;
            if (beta == 0)
                slope -= vec_exp_of_negative(teacher);
            else
                slope *= (beta == 1 ? gap : against_mixture(gap, beta).student) - r.known.mean_log_ratio;
            vec_store(&dstudent, row * r.size + at, r.size - at, slope * factor);
        }
    }
    return NULL;
}

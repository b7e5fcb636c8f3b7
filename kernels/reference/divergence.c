#include "kernels/reference/reference.h"

typedef struct {
    const float *logits;
    double temperature, largest, its_logprob;
} distribution;

static double logprob(const distribution *d, int64_t id) {
    return (d->logits[id] - d->largest) / d->temperature + d->its_logprob;
}

static distribution distribution_of(tensor logits, int64_t row, double temperature) {
    int64_t size = logits->shape[1];
    distribution d = {element_address(logits, row * size), temperature, -INFINITY, 0};
    double total = 0;
    for (int64_t id = 0; id < size; id++)
        d.largest = fmax(d.largest, d.logits[id]);
    for (int64_t id = 0; id < size; id++)
        total += exp(logprob(&d, id));
    d.its_logprob = -log(total);
    return d;
}

// log((1 - beta) e^student + beta e^teacher)
static double log_mixture(double student, double teacher, double beta) {
    if (beta == 0 || beta == 1 || student == teacher)
        return beta == 1 ? teacher : student;
    double larger = fmax(student, teacher);
    return larger + log((1 - beta) * exp(student - larger) + beta * exp(teacher - larger));
}

// One token's part of KL(a ‖ b), from its log-probs.
static double kl_term(double a, double b) {
    return a == -INFINITY ? 0 : exp(a) * (a - b);
}

REFERENCE(divergence) {
    const double beta = args->beta;
    divergence_statistics *statistics = args->statistics->data;
    for (int64_t row = 0; row < args->kl->count; row++) {
        distribution p = distribution_of(args->student, row, args->temperature);
        distribution q = distribution_of(args->teacher, row, args->temperature);
        double reverse = 0, student_to_mixture = 0, teacher_to_mixture = 0;
        for (int64_t id = 0; id < args->student->shape[1]; id++) {
            double student = logprob(&p, id), teacher = logprob(&q, id), mixture = log_mixture(student, teacher, beta);
            reverse += kl_term(student, teacher);
            student_to_mixture += kl_term(student, mixture);
            teacher_to_mixture += kl_term(teacher, mixture);
        }
        double between = beta * teacher_to_mixture + (1 - beta) * student_to_mixture;
        set(args->divergence, row, beta == 0 ? teacher_to_mixture : beta == 1 ? reverse : between);
        set(args->kl, row, reverse);
        statistics[row] = (divergence_statistics){(float)p.largest, (float)p.its_logprob, (float)q.largest,
                                                  (float)q.its_logprob, (float)student_to_mixture};
    }
    return NULL;
}

REFERENCE(divergence_backward) {
    const double beta = args->beta;
    int64_t size = args->student->shape[1];
    for (int64_t row = 0; row < args->ddivergence->count; row++) {
        divergence_statistics known = ((const divergence_statistics *)args->statistics->data)[row];
        distribution p = {element_address(args->student, row * args->student->strides[0]), args->temperature,
                          known.student_largest, known.student_logprob};
        distribution q = {element_address(args->teacher, row * args->teacher->strides[0]), args->temperature,
                          known.teacher_largest, known.teacher_logprob};
        for (int64_t id = 0; id < size; id++) {
            double student = logprob(&p, id), teacher = logprob(&q, id);
            double centered =
                kl_term(student, log_mixture(student, teacher, beta)) - exp(student) * known.mean_log_ratio;
            double slope = beta == 0 ? exp(student) - exp(teacher) : beta == 1 ? centered : (1 - beta) * centered;
            set(args->dstudent, row * size + id, get(args->ddivergence, row) * slope / args->temperature);
        }
    }
    return NULL;
}

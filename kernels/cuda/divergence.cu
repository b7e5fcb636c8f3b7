// Divergences between a student's distribution p and a teacher's q, a block to a row. Both go through the same
// arithmetic, so equal rows give exact zeros.
#include <cfloat>

#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/packs.cuh"

namespace {

// A value for each of the two.
template <class T> struct Both {
    T student, teacher;
    DEVICE Both operator+(Both other) const {
        return {student + other.student, teacher + other.teacher};
    }
};

DEVICE Both<double> block_sum(Both<float> own) {
    return block_fold(Both<double>{own.student, own.teacher}, Add());
}

// The logits, and the settings that both kernels need.
struct Inputs {
    const float *student, *teacher;
    int64_t size, student_stride, teacher_stride;
    double beta;
    float coldness, of_student, of_teacher; // the last two are shares of the mixture

    Inputs(tensor student, tensor teacher, double beta, double temperature)
        : student(elements<float>(student)), teacher(elements<float>(teacher)), size(student->shape[1]),
          student_stride(student->strides[0]), teacher_stride(teacher->strides[0]), beta(beta),
          coldness(float(1 / temperature)), of_student(float(1 - beta)), of_teacher(fmaxf(float(beta), FLT_MIN)) {}

    // Calls visit(i, student's logit, teacher's logit) for the pack from `at` on. Past the row's end both are -inf.
    template <class Visit> DEVICE void each_of_pack(int64_t row, int64_t at, Visit visit) const {
        Pack<float> students = load(student + row * student_stride + at, size - at, -INFINITY);
        Pack<float> teachers = load(teacher + row * teacher_stride + at, size - at, -INFINITY);
        UNROLL
        for (int i = 0; i < PACK; i++)
            visit(i, students[i], teachers[i]);
    }

    // The same for this thread's share of the block's row.
    template <class Visit> DEVICE void each(Visit visit) const {
        each_own_pack(size, [&](int64_t at, int64_t) { each_of_pack(blockIdx.x, at, visit); });
    }

    // (logit - largest) / temperature, kept finite so that its product with a probability of 0 is 0. NaN stays.
    DEVICE float scaled(float logit, float largest) const {
        float value = (logit - largest) * coldness;
        return value < -FLT_MAX ? -FLT_MAX : value;
    }

    DEVICE Both<float> logprobs(float student_logit, float teacher_logit, const divergence_statistics &known) const {
        return {scaled(student_logit, known.student_largest) + known.student_logprob,
                scaled(teacher_logit, known.teacher_largest) + known.teacher_logprob};
    }

    // log(p / m) and log(q / m), from log(p / q). It takes m relative to the larger of p and q, so nothing overflows.
    DEVICE Both<float> against_mixture(float gap) const {
        const float of_larger = gap > 0 ? of_student : of_teacher, of_smaller = gap > 0 ? of_teacher : of_student;
        const float behind = -fabsf(gap), ratio = expf(behind), less_one = of_smaller * (ratio - 1);
        const float ahead = less_one > -0.5f ? -log1pf(less_one) : -logf(fmaf(of_smaller, ratio, of_larger));
        return gap > 0 ? Both<float>{ahead, behind + ahead} : Both<float>{behind + ahead, ahead};
    }
};

// The KL divergence of each from the other. It also sets the row's scales.
DEVICE Both<double> kl_between(const Inputs &in, divergence_statistics &known) {
    Both<float> largest = {-FLT_MAX, -FLT_MAX}, weights = {0, 0}, gaps = {0, 0};
    in.each([&](int, float student, float teacher) {
        largest = {fmaxf(largest.student, student), fmaxf(largest.teacher, teacher)};
    });
    known.student_largest = block_fold(largest.student, Larger());
    known.teacher_largest = block_fold(largest.teacher, Larger());
    in.each([&](int, float student, float teacher) {
        student = in.scaled(student, known.student_largest);
        teacher = in.scaled(teacher, known.teacher_largest);
        float p = expf(student), q = expf(teacher), gap = student - teacher;
        weights = weights + Both<float>{p, q};
        gaps = {fmaf(p, gap, gaps.student), fmaf(q, gap, gaps.teacher)};
    });
    const Both<double> total = block_sum(weights), weighted = block_sum(gaps);
    const double student_log = log(total.student), teacher_log = log(total.teacher), offset = student_log - teacher_log;
    known.student_logprob = float(-student_log);
    known.teacher_logprob = float(-teacher_log);
    return {weighted.student / total.student - offset, offset - weighted.teacher / total.teacher};
}

DEVICE Both<double> kl_to_mixture(const Inputs &in, const divergence_statistics &known) {
    Both<float> terms = {0, 0};
    in.each([&](int, float student, float teacher) {
        Both<float> logprobs = in.logprobs(student, teacher, known);
        Both<float> ratios = in.against_mixture(logprobs.student - logprobs.teacher);
        terms.student = fmaf(expf(logprobs.student), ratios.student, terms.student);
        terms.teacher = fmaf(expf(logprobs.teacher), ratios.teacher, terms.teacher);
    });
    return block_sum(terms);
}

struct Comparing {
    Inputs in;
    float *divergence, *kl;
    divergence_statistics *statistics;
};

__global__ void __launch_bounds__(MAX_THREADS) compare_rows(const __grid_constant__ Comparing p) {
    const double beta = p.in.beta;
    divergence_statistics known;
    Both<double> kl = kl_between(p.in, known);
    const float reverse = float(kl.student);
    double divergence = beta == 0 ? kl.teacher : kl.student;
    if (beta != 0 && beta != 1) {
        kl = kl_to_mixture(p.in, known);
        divergence = beta * kl.teacher + (1 - beta) * kl.student;
    }
    if (threadIdx.x > 0)
        return;
    known.mean_log_ratio = beta == 0 ? 0 : float(kl.student);
    p.divergence[blockIdx.x] = float(divergence);
    p.kl[blockIdx.x] = reverse;
    p.statistics[blockIdx.x] = known;
}

template <class T> struct ComparingBackward {
    Inputs in;
    T *dstudent;
    const divergence_statistics *statistics;
    const float *ddivergence;
    int64_t rows;
};

template <class T>
__global__ void __launch_bounds__(THREADS) compare_rows_backward(const __grid_constant__ ComparingBackward<T> p) {
    const Inputs &in = p.in;
    int64_t packs = ceil_div(in.size, PACK), row = grid_thread() / packs, at = (grid_thread() - row * packs) * PACK;
    if (row >= p.rows)
        return;
    const divergence_statistics known = p.statistics[row];
    const bool is_forward = in.beta == 0, is_reverse = in.beta == 1;
    const float factor = p.ddivergence[row] * in.coldness * (is_reverse ? 1 : in.of_student);
    float grads[PACK];
    in.each_of_pack(row, at, [&](int i, float student, float teacher) {
        Both<float> logprobs = in.logprobs(student, teacher, known);
        float slope = expf(logprobs.student), gap = logprobs.student - logprobs.teacher;
        if (is_forward)
            slope -= expf(logprobs.teacher);
        else
            slope *= (is_reverse ? gap : in.against_mixture(gap).student) - known.mean_log_ratio;
        grads[i] = slope * factor;
    });
    store(p.dstudent + row * in.size + at, in.size - at, grads);
}

} // namespace

CUDA_BODY(divergence) {
    Comparing p = {Inputs(args->student, args->teacher, args->beta, args->temperature),
                   elements<float>(args->divergence), elements<float>(args->kl),
                   elements<divergence_statistics>(args->statistics)};
    return launch(context, compare_rows, {args->kl->count, threads_for_row(p.in.size, 4 * PACK), FOLD_BYTES}, p);
}

CUDA_BODY(divergence_backward) {
    return with_float_type(args->dstudent, [&](auto type) {
        using T = decltype(type);
        ComparingBackward<T> p = {Inputs(args->student, args->teacher, args->beta, args->temperature),
                                  elements<T>(args->dstudent), elements<divergence_statistics>(args->statistics),
                                  elements<float>(args->ddivergence), args->ddivergence->count};
        return launch(context, compare_rows_backward<T>, thread_for_each(p.rows * ceil_div(p.in.size, PACK)), p);
    });
}

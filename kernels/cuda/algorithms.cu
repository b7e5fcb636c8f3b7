// Which of cuBLASLt's algorithms takes a product. Its heuristic picks by size, and each may sum in its own order.
//
// A row of a forward product must have the same bits in any batch. So before a shape is first multiplied, each bucket
// of rows gets an algorithm without split-K that a probe has shown to agree with the others'. Backward products need
// only repeat, and take the heuristic's favourite.
#include "kernels/cuda/blas.cuh"

namespace {

// The fast kernels need 16 bytes in every respect. One row alone is judged as it would be among others.
bool is_aligned(const Matrix &matrix) {
    const int per_load = matrix.values.is_bf16 ? 8 : 4;
    return matrix.is_wide && matrix.length % per_load == 0 && matrix.line_stride % per_load == 0;
}

bool is_plain(const Matrix &matrix) {
    return is_aligned(matrix) && matrix.line_stride >= matrix.length;
}

bool suits_blas(const Product &p) {
    bool out_is_bf16 = p.out.values.is_bf16, in_is_bf16 = p.a.values.is_bf16;
    if (p.batch > 1 || p.k == 0 || (out_is_bf16 && !in_is_bf16) || !is_plain(p.a) || !is_plain(p.b) || !is_plain(p.out))
        return false;
    if (p.addend.values.data && p.addend.values.is_bf16 != out_is_bf16)
        return false;
    return has_bias(p) ? is_aligned(p.addend) && out_is_bf16 == in_is_bf16 : is_plain(p.addend);
}

// The first algorithm that gives the expected bits throughout a bucket. Training's is the last resort.
const char *choose_for_bucket(const Probe &probe, size_t bucket, Buckets &buckets, bool *is_found) {
    const int64_t fewest = bucket == 0 ? 1 : BUCKET_ROWS[bucket - 1] + 1, most = BUCKET_ROWS[bucket];
    const std::vector<Algorithm> *suggested;
    TRY(suggest(device_of(probe.context), resized(probe.product, most, probe.product.k), false, &suggested));
    *is_found = false;
    for (size_t i = 0; i <= suggested->size() && !*is_found; i++) {
        buckets[bucket] = i < suggested->size() ? (*suggested)[i] : buckets.back();
        TRY(probe.confirm(buckets[bucket], fewest, most, is_found));
    }
    return nullptr;
}

// With the bits of this algorithm, which takes the largest bucket.
const char *choose_around(const Probe &probe, const Algorithm &largest, std::optional<Buckets> *chosen) {
    Buckets buckets;
    bool agrees = false;
    buckets.back() = largest;
    TRY(probe.expect(largest, &agrees));
    if (agrees)
        TRY(probe.confirm(largest, BUCKET_ROWS.end()[-2] + 1, BUCKET_ROWS.back(), &agrees));
    for (size_t bucket = 0; bucket + 1 < buckets.size() && agrees; bucket++)
        TRY(choose_for_bucket(probe, bucket, buckets, &agrees));
    if (agrees)
        *chosen = buckets;
    return nullptr;
}

const char *choose_invariant(rille_context *context, const Product &p, std::optional<Buckets> *chosen) {
    Probe probe = {context, p, nullptr};
    TRY(probe.open());
    const std::vector<Algorithm> *suggested;
    TRY(suggest(device_of(context), resized(probe.product, BUCKET_ROWS.back(), p.k), false, &suggested));
    for (size_t i = 0; i < suggested->size() && !*chosen; i++)
        TRY(choose_around(probe, (*suggested)[i], chosen));
    if (!*chosen)
        add_note(device_of(context),
                 "cuBLASLt is not batch-invariant for products of %lld inputs and %lld outputs on this GPU, so Rille's "
                 "own GEMM takes them at every size, which may be slower\n",
                 (long long)p.k, (long long)p.n);
    return nullptr;
}

const char *multiply_invariantly(rille_context *context, const Product &p, bool *is_done) {
    gpu *device = device_of(context);
    const Shape shape = shape_of(resized(p, 0, p.k));
    auto known = device->blas->invariant.find(shape);
    if (known == device->blas->invariant.end()) {
        std::optional<Buckets> chosen;
        TRY(choose_invariant(context, p, &chosen));
        known = device->blas->invariant.emplace(shape, chosen).first;
    }
    if (!known->second)
        return nullptr;
    size_t bucket = 0;
    while (bucket + 1 < BUCKET_ROWS.size() && BUCKET_ROWS[bucket] < p.m)
        bucket++;
    TRY(run_algorithm(device, p, (*known->second)[bucket], is_done));
    // Our own GEMM would give these rows other bits than they had in earlier batches.
    return *is_done ? nullptr
                    : fail(device,
                           "cuBLASLt refuses %lld rows of a product with %lld inputs and %lld outputs, though it has "
                           "taken others; set RILLE_CUDA_GEMM=own",
                           (long long)p.m, (long long)p.k, (long long)p.n);
}

int64_t next_power_of_two(int64_t count) {
    int64_t power = 64;
    while (power < count)
        power *= 2;
    return power;
}

// The number of tokens differs in every micro-batch, so it is rounded up. It is the depth of a weight's gradient.
const char *multiply_freely(gpu *device, const Product &p, bool *is_done) {
    const Product nominal =
        p.a.is_by_rows ? resized(p, next_power_of_two(p.m), p.k) : resized(p, p.m, next_power_of_two(p.k));
    const bool may_split = p.k % SPLIT_STEP == 0;
    const std::vector<Algorithm> *suggested;
    TRY(suggest(device, nominal, may_split, &suggested));
    for (size_t i = 0; i < suggested->size() && !*is_done; i++)
        TRY(run_algorithm(device, p, (*suggested)[i], is_done));
    return nullptr;
}

} // namespace

Product resized(Product p, int64_t m, int64_t k) {
    auto resize = [](Matrix &matrix, int64_t rows, int64_t columns) {
        matrix.lines = matrix.is_by_rows ? rows : columns;
        matrix.line_stride = matrix.length = matrix.is_by_rows ? columns : rows;
    };
    p.m = m;
    p.k = k;
    resize(p.a, m, k);
    resize(p.b, k, p.n);
    resize(p.out, m, p.n);
    if (has_full_addend(p))
        resize(p.addend, m, p.n);
    return p;
}

const char *blas_gemm(rille_context *context, const Product &p, bool is_invariant, bool *is_done) {
    if (!suits_blas(p))
        return nullptr;
    TRY(is_invariant ? multiply_invariantly(context, p, is_done) : multiply_freely(device_of(context), p, is_done));
    device_of(context)->declined_products += !*is_done;
    return nullptr;
}

// Attention for f32 and for any head size, without tensor cores. A warp makes one row of a result, as a weighted sum
// of rows that it takes 32 at a time: each lane finds the weight of one, and then the lanes share out the columns.
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/folds.cuh"

namespace {

constexpr int WARPS = 4;

template <class T> DEVICE float dot(const T *a, const T *b, int width) {
    float sum = 0;
    for (int at = 0; at < width; at += PACK) {
        Pack<T> left = load(a + at, width - at), right = load(b + at, width - at);
        float part = 0;
        UNROLL
        for (int i = 0; i < PACK; i++)
            part = fmaf(left[i], right[i], part);
        sum += part;
    }
    return sum;
}

struct Offers {
    const void *rows[WARP];
    float weights[WARP];
};

// sums = sums · factor + the lanes' rows times their weights. A lane with no row offers NULL. Each lane alone touches
// its columns of the sums.
template <class T> DEVICE void add_rows(float *sums, int width, float factor, const T *row, float weight) {
    Offers &offers = shared_memory<Offers>()[warp()];
    __syncwarp();
    offers.rows[lane()] = row;
    offers.weights[lane()] = weight;
    __syncwarp();
    for (int column = lane(); column < width; column += WARP) {
        float sum = 0;
        for (int i = 0; i < WARP; i++) {
            if (offers.rows[i])
                sum = fmaf(offers.weights[i], widened(static_cast<const T *>(offers.rows[i])[column]), sum);
        }
        sums[column] = fmaf(sums[column], factor, sum);
    }
}

DEVICE float *cleared(float *sums, int width) {
    for (int column = lane(); column < width; column += WARP)
        sums[column] = 0;
    return sums;
}

// The warp's sums follow the offers in shared memory.
DEVICE float *own_sums(int width) {
    return cleared(reinterpret_cast<float *>(shared_memory<Offers>() + WARPS) + warp() * width, width);
}

Geometry warp_for_each_row(int64_t rows, int width_of_sums) {
    return {ceil_div(rows, WARPS), WARPS * WARP, WARPS * (sizeof(Offers) + width_of_sums * sizeof(float))};
}

// Where key number `key` of the query's segment is stored, or -1 if the query does not see it.
DEVICE int visible_row(const Attention &p, const QueryTile<1> &own, int key) {
    int row = p.is_in_window(own.visible_keys(p, 0) - 1 - key) ? p.key_row(own.part, key) : -1;
    return p.is_stored(row) ? row : -1;
}

template <class T> __global__ void __launch_bounds__(WARPS *WARP, 4) attend(const __grid_constant__ Attention p) {
    p.report_flaws();
    const QueryTile<1> own(p, grid_thread() / WARP);
    if (own.rows == 0)
        return;
    const T *q = own.of<T>(p, p.q, 0);
    float *sums = own_sums(p.width), largest = -INFINITY, total = 0;
    for (int first = own.first_key(p, WARP); first < own.visible_keys(p, 0); first += WARP) {
        int row = visible_row(p, own, first + lane());
        float score = row < 0 ? -INFINITY : p.scale * dot(q, p.k.at<T>(own.batch, row, own.kv_head), p.width);
        float larger = fmaxf(largest, warp_fold(score, Larger()));
        float factor = expf(largest - larger), weight = expf(score - larger);
        total = fmaf(total, factor, weight);
        largest = larger;
        add_rows<T>(sums, p.width, factor, row < 0 ? nullptr : p.v.at<T>(own.batch, row, own.kv_head), weight);
    }
    total = warp_fold(total, Add());
    for (int column = lane(); column < p.width; column += WARP)
        store_one(own.of<T>(p, p.out, 0) + column, sums[column] / total);
    if (lane() == 0)
        p.lse[own.statistic(p, 0)] = largest + logf(total);
}

// One query's weight on one key, and the gradient of their product.
struct Link {
    float weight, dproduct;
};

template <class T> DEVICE Link link(const AttentionBackward &p, int batch, int query, int head, int row) {
    const Attention &in = p.in;
    int kv_head = head / in.group;
    int64_t statistic = in.statistic(batch, query, head);
    float score = in.scale * dot(in.q.at<T>(batch, query, head), in.k.at<T>(batch, row, kv_head), in.width);
    float dweight = dot(p.dout.at<T>(batch, query, head), in.v.at<T>(batch, row, kv_head), in.width);
    float weight = expf(score - in.lse[statistic]);
    return {weight, weight * (dweight - p.expected[statistic]) * in.scale};
}

template <class T>
__global__ void __launch_bounds__(WARPS *WARP, 4) query_gradients(const __grid_constant__ AttentionBackward p) {
    const Attention &in = p.in;
    const QueryTile<1> own(in, grid_thread() / WARP);
    if (own.rows == 0)
        return;
    const int query = own.part.first_query + own.query(in, 0), head = own.head(in, 0);
    float *sums = own_sums(in.width);
    for (int first = own.first_key(in, WARP); first < own.visible_keys(in, 0); first += WARP) {
        int row = visible_row(in, own, first + lane());
        float dproduct = row < 0 ? 0 : link<T>(p, own.batch, query, head, row).dproduct;
        add_rows<T>(sums, in.width, 1, row < 0 ? nullptr : in.k.at<T>(own.batch, row, own.kv_head), dproduct);
    }
    for (int column = lane(); column < in.width; column += WARP)
        store_one(own.of<T>(in, p.dq, 0) + column, sums[column]);
}

template <class T>
__global__ void __launch_bounds__(WARPS *WARP, 4) key_gradients(const __grid_constant__ AttentionBackward p) {
    const Attention &in = p.in;
    const int64_t job = grid_thread() / WARP, line = job / in.heads;
    const int head = int(job % in.heads), row = int(line % in.stored_keys), batch = int(line / in.stored_keys);
    if (batch >= in.batches)
        return;
    float *dk = cleared(p.dk.at<float>(batch, row, head), in.width);
    float *dv = cleared(p.dv.at<float>(batch, row, head), in.width);
    for (int64_t index = 0; index < in.segments.count; index++) {
        const KeyRange range = p.ranges[row / KEY_TILE * in.segments.count + index];
        for (int key = int(range.first); key >= 0 && key <= range.last; key++) {
            const segment part = in.until_passed(in.segments.parts[index], key);
            if (in.key_row(part, key) != row)
                continue;
            for (int first = max(0, in.first_query_of(part, key)); first < part.queries; first += WARP) {
                bool exists = first + lane() < part.queries;
                int query = part.first_query + first + lane();
                Link found = exists ? link<T>(p, batch, query, head, row) : Link{};
                add_rows<T>(dk, in.width, 1, exists ? in.q.at<T>(batch, query, head) : nullptr, found.dproduct);
                add_rows<T>(dv, in.width, 1, exists ? p.dout.at<T>(batch, query, head) : nullptr, found.weight);
            }
        }
    }
}

} // namespace

const char *general_forward(rille_context *context, const Attention &p, tensor q) {
    return with_float_type(q, [&](auto type) {
        return launch(context, attend<decltype(type)>, warp_for_each_row(query_tiles(p, 1), p.width), p);
    });
}

const char *general_backward(rille_context *context, const AttentionBackward &p, tensor q) {
    return with_float_type(q, [&](auto type) {
        using T = decltype(type);
        TRY(launch(context, query_gradients<T>, warp_for_each_row(query_tiles(p.in, 1), p.in.width), p));
        int64_t rows = int64_t(p.in.batches) * p.in.stored_keys * p.in.heads;
        return launch(context, key_gradients<T>, warp_for_each_row(rows, 0), p);
    });
}

#include "kernels/reference/reference.h"
#include "kernels/segments.h"

// One head of one query.
typedef struct {
    const attention_inputs *in;
    const segment *part;
    int64_t batch, row, head, passed, keys;
} query;

static query query_at(const attention_inputs *in, int64_t index) {
    int64_t heads = in->q->shape[2], length = in->q->shape[1];
    query q = {in, segment_at(in, 0), index / heads / length, index / heads % length, index % heads, 0, 0};
    while (q.row >= q.part->first_query + q.part->queries)
        q.part++;
    q.keys = visible_keys(in, q.part, q.row - q.part->first_query);
    q.passed = passed_keys(in, q.part, q.row - q.part->first_query);
    return q;
}

static int64_t query_offset(const query *q, tensor t) {
    return head_offset(t, q->batch, q->row, q->head);
}

static int64_t key_offset(const query *q, tensor t, int64_t key) {
    return head_offset(t, q->batch, key_row(q->in, q->part, key), q->head / heads_per_group(q->in));
}

static double dot(tensor a, int64_t a_offset, tensor b, int64_t b_offset) {
    double sum = 0;
    for (int64_t d = 0; d < last_size(a); d++)
        sum += get(a, a_offset + d) * get(b, b_offset + d);
    return sum;
}

static double score(const query *q, int64_t key) {
    return q->in->scale * dot(q->in->q, query_offset(q, q->in->q), q->in->k, key_offset(q, q->in->k, key));
}

REFERENCE(attention) {
    int64_t width = last_size(args->out);
    double *sums = context->workspace(context, (size_t)width * sizeof *sums);
    if (!sums)
        return NO_WORKSPACE;
    for (int64_t i = 0; i < args->lse->count; i++) {
        query q = query_at(&args->in, i);
        double largest = -INFINITY, total = 0;
        for (int64_t key = q.passed; key < q.keys; key++)
            largest = fmax(largest, score(&q, key));
        memset(sums, 0, (size_t)width * sizeof *sums);
        for (int64_t key = q.passed; key < q.keys; key++) {
            double weight = exp(score(&q, key) - largest);
            total += weight;
            for (int64_t d = 0; d < width; d++)
                sums[d] += weight * get(args->in.v, key_offset(&q, args->in.v, key) + d);
        }
        for (int64_t d = 0; d < width; d++)
            set(args->out, i * width + d, sums[d] / total);
        set(args->lse, i, largest + log(total));
    }
    return NULL;
}

REFERENCE(attention_backward) {
    const attention_inputs *in = &args->in;
    int64_t width = last_size(args->out);
    double *dq = context->workspace(context, (size_t)width * sizeof *dq);
    if (!dq)
        return NO_WORKSPACE;
    float *dk = args->dk->data, *dv = args->dv->data;
    memset(dk, 0, (size_t)args->dk->count * sizeof *dk);
    memset(dv, 0, (size_t)args->dv->count * sizeof *dv);
    for (int64_t i = 0; i < args->lse->count; i++) {
        query q = query_at(in, i);
        double expected = dot(args->dout, i * width, args->out, i * width);
        memset(dq, 0, (size_t)width * sizeof *dq);
        for (int64_t key = q.passed; key < q.keys; key++) {
            double weight = exp(score(&q, key) - get(args->lse, i));
            double dweight = dot(args->dout, i * width, in->v, key_offset(&q, in->v, key));
            double dscore = weight * (dweight - expected) * in->scale;
            int64_t at = head_offset(args->dk, q.batch, key_row(in, q.part, key), q.head);
            for (int64_t d = 0; d < width; d++) {
                dq[d] += dscore * get(in->k, key_offset(&q, in->k, key) + d);
                dk[at + d] += (float)(dscore * get(in->q, query_offset(&q, in->q) + d));
                dv[at + d] += (float)(weight * get(args->dout, i * width + d));
            }
        }
        for (int64_t d = 0; d < width; d++)
            set(args->dq, i * width + d, dq[d]);
    }
    return NULL;
}

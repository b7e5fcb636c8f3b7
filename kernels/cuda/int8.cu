// Matrices in the format of kernels/int8.h. A warp holds a block of 64 values, two in each lane. Products use dp4a.
#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/fusion.h"
#include "kernels/int8.h"

namespace {

// Forward's integer sums are this long, and so cannot overflow.
constexpr int SPAN = 1024;

// A lane's values: those at its own number, and 32 further on.
struct Pair {
    float values[2];
};

struct Rows {
    Floats floats;
    int64_t count, width, stride;

    Rows(tensor t) : floats(t), count(t ? t->shape[0] : 0), width(t ? t->shape[1] : 0), stride(t ? t->strides[0] : 0) {}

    // 0 outside the matrix.
    DEVICE float at(int64_t row, int64_t column) const {
        return row < count && column < width ? floats.get(row * stride + column) : 0;
    }
    DEVICE Pair block(int64_t row, int64_t first) const {
        return {{at(row, first + lane()), at(row, first + lane() + WARP)}};
    }
};

DEVICE Pair rotated(Pair pair) {
    UNROLL
    for (int distance = 1; distance < WARP; distance *= 2) {
        UNROLL
        for (float &value : pair.values) {
            float other = exchanged(value, distance);
            value = lane() & distance ? other - value : value + other;
        }
    }
    return {{pair.values[0] + pair.values[1], pair.values[0] - pair.values[1]}};
}

// The largest magnitude, perhaps of a pair's sum too, as bits that rank NaN and infinity above all.
DEVICE uint32_t peak_bits(Pair pair, bool limits_pairs) {
    uint32_t peak = 0;
    UNROLL
    for (float value : pair.values) {
        float sum = value + exchanged(value, 1);
        peak = max(peak, max(__float_as_uint(fabsf(value)), limits_pairs ? __float_as_uint(fabsf(sum)) : 0u));
    }
    return peak;
}

// NaN if a value is not finite.
DEVICE float warp_peak(uint32_t bits) {
    float peak = __uint_as_float(warp_fold(bits, Larger()));
    return peak + peak * 0;
}

DEVICE float rotated_peak(const Rows &rows, int64_t row, bool limits_pairs) {
    uint32_t bits = 0;
    for (int64_t first = 0; first < rows.width; first += INT8_BLOCK)
        bits = max(bits, peak_bits(rotated(rows.block(row, first)), limits_pairs));
    return warp_peak(bits);
}

// Adding 1.5 · 2^23 rounds to an integer, and leaves that in the low bits.
DEVICE uint8_t rounded(float value, float peak, int bias) {
    return uint8_t(__float_as_uint(value * code_factor(peak) + 0x1.8p23f) + bias);
}

struct Quantize {
    Rows weight;
    uint8_t *codes;
    float *scales;
    int64_t outputs, inputs;
};

__global__ void __launch_bounds__(THREADS) quantize_weight(const __grid_constant__ Quantize p) {
    int64_t row = grid_thread() / WARP;
    if (row >= p.outputs)
        return;
    float peak = rotated_peak(p.weight, row, false);
    if (lane() == 0)
        p.scales[row] = peak / INT8_LIMIT / INT8_BLOCK;
    for (int64_t first = 0; first < p.inputs; first += INT8_BLOCK) {
        Pair pair = rotated(p.weight.block(row, first));
        UNROLL
        for (int i = 0; i < 2; i++)
            p.codes[code_offset(p.inputs, row, first + lane() + i * WARP)] = rounded(pair.values[i], peak, INT8_BIAS);
    }
}

struct Lookup {
    Rows out;
    const uint8_t *codes;
    const float *scales;
    const int32_t *ids;
    int64_t outputs, inputs;
    Reporter reporter;
};

__global__ void __launch_bounds__(THREADS) look_up_rows(const __grid_constant__ Lookup p) {
    int64_t blocks = p.inputs / INT8_BLOCK, row = grid_thread() / WARP / blocks;
    if (row >= p.out.count || !p.reporter.accepts(p.ids[row], p.outputs))
        return;
    int64_t id = p.ids[row], column = grid_thread() / WARP % blocks * INT8_BLOCK + lane();
    auto code = [&](int64_t input) { return float(p.codes[code_offset(p.inputs, id, input)] - INT8_BIAS); };
    Pair pair = rotated({{code(column), code(column + WARP)}});
    UNROLL
    for (int i = 0; i < 2; i++) {
        if (column + i * WARP < p.out.width)
            p.out.floats.set(row * p.out.stride + column + i * WARP, pair.values[i] * p.scales[id]);
    }
}

struct Product {
    Rows out, x, addend, low;
    Floats up;
    int64_t rank, up_strides[2];
    fused_layers layers;
    const uint8_t *codes;
    const float *scales;
    const int32_t *experts;
    int64_t count, outputs, inputs, depth;
    uint8_t *left;      // [rows of out][depth], signed
    float *left_scales; // one for each block of that
    Reporter reporter;

    DEVICE int64_t expert_of(int64_t row) const {
        return experts && reporter.accepts(experts[row], count) ? experts[row] : 0;
    }
};

template <bool BACKWARD> __global__ void __launch_bounds__(THREADS) quantize_rows(const __grid_constant__ Product p) {
    int64_t row = grid_thread() / WARP;
    if (row >= p.out.count)
        return;
    int64_t source = row / (p.out.count / p.x.count);
    const float *scales = p.scales + p.expert_of(row) * p.outputs;
    float peak = BACKWARD ? 0 : rotated_peak(p.x, source, true);
    for (int64_t first = 0; first < p.depth; first += INT8_BLOCK) {
        Pair pair = p.x.block(source, first);
        if constexpr (BACKWARD) {
            pair = {{pair.values[0] * scales[first + lane()], pair.values[1] * scales[first + lane() + WARP]}};
            peak = warp_peak(peak_bits(pair, true));
        } else {
            pair = rotated(pair);
        }
        UNROLL
        for (int i = 0; i < 2; i++)
            p.left[row * p.depth + first + lane() + i * WARP] = rounded(pair.values[i], peak, 0);
        if (lane() == 0)
            p.left_scales[(row * p.depth + first) / INT8_BLOCK] = peak / INT8_LIMIT;
    }
}

// The signed codes of a column of the result, at four places of the depth.
template <bool BACKWARD> DEVICE int word_of(const uint8_t *codes, int64_t inputs, int64_t column, int64_t at) {
    uint32_t word;
    if constexpr (BACKWARD) {
        uint4 square = *reinterpret_cast<const uint4 *>(codes + code_offset(inputs, at, column / 4 * 4));
        auto byte = [&](uint32_t of) { return of >> column % 4 * 8 & 0xff; };
        word = byte(square.x) | byte(square.y) << 8 | byte(square.z) << 16 | byte(square.w) << 24;
    } else {
        word = *reinterpret_cast<const uint32_t *>(codes + code_offset(inputs, column, at));
    }
    return int(word ^ 0x80808080);
}

DEVICE void write_result(const Product &p, int64_t row, int64_t column, float sum) {
    if (column >= p.out.width)
        return;
    sum += p.addend.at(row, column);
    for (int64_t i = 0; i < p.rank; i++)
        sum = fmaf(p.low.at(row, layer_at(p.layers, column) * p.rank + i),
                   p.up.get(i * p.up_strides[0] + column * p.up_strides[1]), sum);
    p.out.floats.set(row * p.out.stride + column, sum);
}

// A warp makes ROWS rows of 64 columns. Those rows meet the same matrix.
template <bool BACKWARD, int ROWS>
__global__ void __launch_bounds__(THREADS) multiply_int8(const __grid_constant__ Product p) {
    const int64_t blocks = ceil_div(p.out.count, ROWS), first_row = grid_thread() / WARP % blocks * ROWS;
    const int64_t column = grid_thread() / WARP / blocks * INT8_BLOCK + lane();
    if (column - lane() >= p.out.width)
        return;
    const int64_t expert = p.expert_of(first_row);
    const uint8_t *codes = p.codes + expert * p.outputs * p.inputs;
    auto start_of = [&](int i) { return min_i64(first_row + i, p.out.count - 1) * p.depth; };
    Pair totals[ROWS] = {};
    for (int64_t first = 0; first < p.depth; first += BACKWARD ? INT8_BLOCK : SPAN) {
        int sums[ROWS][2] = {};
        for (int64_t at = first; at < min_i64(p.depth, first + (BACKWARD ? INT8_BLOCK : SPAN)); at += 4) {
            int words[2] = {word_of<BACKWARD>(codes, p.inputs, column, at),
                            word_of<BACKWARD>(codes, p.inputs, column + WARP, at)};
            UNROLL
            for (int i = 0; i < ROWS; i++) {
                int values = *reinterpret_cast<const int *>(p.left + start_of(i) + at);
                sums[i][0] = __dp4a(words[0], values, sums[i][0]);
                sums[i][1] = __dp4a(words[1], values, sums[i][1]);
            }
        }
        UNROLL
        for (int i = 0; i < 2 * ROWS; i++) {
            float &total = totals[i / 2].values[i % 2];
            total = fmaf(float(sums[i / 2][i % 2]), p.left_scales[(start_of(i / 2) + first) / INT8_BLOCK], total);
        }
    }
    UNROLL
    for (int i = 0; i < ROWS; i++) {
        Pair pair = BACKWARD ? rotated(totals[i]) : totals[i];
        UNROLL
        for (int j = 0; j < 2; j++) {
            float scale = BACKWARD ? 1 : p.scales[expert * p.outputs + column + j * WARP];
            if (first_row + i < p.out.count)
                write_result(p, first_row + i, column + j * WARP, pair.values[j] * scale);
        }
    }
}

template <bool BACKWARD> const char *multiply(rille_context *context, const Product &p) {
    constexpr int ROWS = 8;
    int64_t panels = ceil_div(p.out.width, INT8_BLOCK);
    if (const char *failure = launch(context, quantize_rows<BACKWARD>, warp_for_each(p.out.count), p))
        return failure;
    if (p.experts)
        return launch(context, multiply_int8<BACKWARD, 1>, warp_for_each(p.out.count * panels), p);
    return launch(context, multiply_int8<BACKWARD, ROWS>, warp_for_each(ceil_div(p.out.count, ROWS) * panels), p);
}

} // namespace

CUDA_BODY(int8_quantize) {
    const int64_t *shape = args->codes->shape;
    Quantize p = {args->weight, elements<uint8_t>(args->codes), elements<float>(args->scales), shape[0], shape[1]};
    return launch(context, quantize_weight, warp_for_each(p.outputs), p);
}

CUDA_BODY(int8_rows) {
    const int64_t *shape = args->codes->shape;
    Lookup p = {args->out,
                elements<uint8_t>(args->codes),
                elements<float>(args->scales),
                elements<int32_t>(args->ids),
                shape[0],
                shape[1],
                {context, SLOT_int8_rows}};
    return launch(context, look_up_rows, warp_for_each(p.out.count * p.inputs / INT8_BLOCK), p);
}

CUDA_BODY(int8_matmul) {
    if (args->out->count == 0)
        return nullptr;
    int64_t depth = round_up(last_size(args->x), INT8_BLOCK), bytes = args->out->shape[0] * depth;
    auto *left = static_cast<uint8_t *>(context->workspace(context, bytes + bytes / INT8_BLOCK * sizeof(float)));
    if (!left)
        return NO_WORKSPACE;
    const int64_t *shape = args->codes->shape;
    Product p = {args->out,
                 args->x,
                 args->addend,
                 args->low,
                 args->up,
                 args->up ? args->up->shape[0] : 0,
                 {args->up ? args->up->strides[0] : 0, args->up ? args->up->strides[1] : 0},
                 args->layers,
                 elements<uint8_t>(args->codes),
                 elements<float>(args->scales),
                 elements<int32_t>(args->experts),
                 shape[0],
                 shape[1],
                 shape[2],
                 depth,
                 left,
                 reinterpret_cast<float *>(left + bytes),
                 {context, SLOT_int8_matmul}};
    return args->backward ? multiply<true>(context, p) : multiply<false>(context, p);
}

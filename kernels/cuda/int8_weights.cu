// Turns a weight into the format of kernels/int8.h, and its rows back into floats.
#include "kernels/cuda/int8_blocks.cuh"

namespace {

struct Quantize {
    Rows weight;
    uint8_t *codes;
    float *scales;
    int64_t inputs;
};

__global__ void __launch_bounds__(MAX_THREADS) quantize_weight(const __grid_constant__ Quantize p) {
    const int64_t row = blockIdx.x;
    const float peak = rotated_peak(p.weight, row, false), factor = code_factor(peak);
    if (threadIdx.x == 0)
        p.scales[row] = peak / INT8_LIMIT / INT8_BLOCK;
    each_own_block(p.inputs, [&](int64_t first) {
        Block block = p.weight.read(row, first);
        block.rotate();
        if (first >= p.inputs)
            return;
        each_value([&](int half, int i) {
            uint8_t *codes = p.codes + code_offset(p.inputs, row, first + pack_start(half) + i);
            if (i % 4 == 0)
                *reinterpret_cast<uint32_t *>(codes) = block.rounded(half, i, factor) ^ BIASES;
        });
    });
}

struct Lookup {
    Rows out;
    const uint8_t *codes;
    const float *scales;
    const int32_t *ids;
    int64_t outputs, inputs;
    Reporter reporter;
};

__global__ void __launch_bounds__(MAX_THREADS) look_up_rows(const __grid_constant__ Lookup p) {
    const int32_t id = p.ids[blockIdx.x];
    if (!p.reporter.accepts(id, p.outputs))
        return;
    each_own_block(p.inputs, [&](int64_t first) {
        const uint8_t *codes = p.codes + code_offset(p.inputs, id, min_i64(first, p.inputs - INT8_BLOCK));
        Block block;
        each_value([&](int half, int i) {
            block.values[half][i] = float(codes[code_offset(p.inputs, 0, pack_start(half) + i)] - INT8_BIAS);
        });
        block.rotate();
        each_value([&](int half, int i) { block.values[half][i] *= p.scales[id]; });
        p.out.write(blockIdx.x, first, block);
    });
}

} // namespace

CUDA_BODY(int8_quantize) {
    const int64_t *shape = args->codes->shape;
    Quantize p = {args->weight, elements<uint8_t>(args->codes), elements<float>(args->scales), shape[1]};
    return launch(context, quantize_weight, block_for_each_row(shape[0], p.inputs), p);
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
    return launch(context, look_up_rows, block_for_each_row(p.out.count, p.inputs), p);
}

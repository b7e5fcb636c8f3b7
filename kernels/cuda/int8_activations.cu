// Quantizes the rows of x for a product with an int8 weight, to the same codes as on the CPU.
#include "kernels/cuda/int8_product.cuh"

namespace {

DEVICE void write_codes(const Int8Product &p, int64_t first, const Block &block, float peak) {
    if (first >= p.x.width)
        return;
    QuantizedBlock *to = p.quantized_at(first / INT8_BLOCK, blockIdx.x);
    const float factor = code_factor(peak);
    UNROLL
    for (int half = 0; half < 2; half++) {
        uint2 codes = {block.rounded(half, 0, factor), block.rounded(half, 4, factor)};
        *reinterpret_cast<uint2 *>(to->codes + pack_start(half)) = codes;
    }
    if (lane() % BLOCK_LANES == 0)
        *reinterpret_cast<float4 *>(&to->scale) = {peak / INT8_LIMIT, 0, 0, 0};
}

DEVICE int own_row_of_x(const Int8Product &p) {
    return p.experts ? p.groups.rows[blockIdx.x] : int(blockIdx.x);
}

DEVICE void quantize_row(const Int8Product &p) {
    const int row = own_row_of_x(p);
    const float peak = rotated_peak(p.x, row, true);
    each_own_block(p.x.width, [&](int64_t first) {
        Block block = p.x.read(row, first);
        block.rotate();
        write_codes(p, first, block, peak);
    });
}

// The weight's scales lie along the depth, so they go into x.
DEVICE void quantize_gradient(const Int8Product &p) {
    const int row = own_row_of_x(p), expert = p.experts ? p.experts[p.row_at(blockIdx.x)] : 0;
    if (expert < 0 || expert >= p.matrices)
        return; // the sort has reported it, and no tile has this place
    const float *scales = p.scales + expert * p.outputs;
    each_own_block(p.x.width, [&](int64_t first) {
        Block block = p.x.read(row, first);
        const float *own = scales + min_i64(first, p.outputs - INT8_BLOCK);
        const Pack<float> factors[] = {load(own + pack_start(0), PACK), load(own + pack_start(1), PACK)};
        each_value([&](int half, int i) { block.values[half][i] *= factors[half][i]; });
        write_codes(p, first, block, peak_of(warp_fold<BLOCK_LANES>(block.peak_bits(true), Larger())));
    });
}

// A block for each place, and after them a thread for each pack of LoRA's operands.
template <bool BACKWARD>
__global__ void __launch_bounds__(MAX_THREADS) quantize_rows(const __grid_constant__ Int8Product p) {
    for (int64_t i = grid_thread(); i < p.splits.warps; i += int64_t(gridDim.x) * blockDim.x)
        p.splits.arrivals[i] = 0;
    const int64_t pack = grid_thread() - p.out.count * blockDim.x;
    if (blockIdx.x < p.out.count)
        BACKWARD ? quantize_gradient(p) : quantize_row(p);
    else if (pack < p.lora.packs())
        p.lora.copy_pack(pack);
}

} // namespace

const char *quantize_activations(rille_context *context, const Int8Product &p, bool is_backward) {
    Geometry geometry = block_for_each_row(p.out.count, p.x.width);
    geometry.blocks += ceil_div(p.lora.packs(), geometry.threads);
    return launch(context, is_backward ? quantize_rows<true> : quantize_rows<false>, geometry, p);
}

// Our own GEMM, for a batch of plain matrices.
#include "kernels/cuda/gemm.cuh"

namespace {

template <int SIZE, bool A_BY_ROWS, bool B_BY_ROWS>
__global__ void __launch_bounds__(2 * SIZE, 1) multiply_bf16(const __grid_constant__ Product p) {
    multiply_square_bf16<SIZE, A_BY_ROWS, B_BY_ROWS>(p, own_square(p, SIZE));
}

__global__ void __launch_bounds__(THREADS) multiply_f32(const __grid_constant__ Product p) {
    multiply_square_f32(p, own_square(p, F32_SIZE));
}

template <int SIZE> const char *launch_bf16(rille_context *context, const Product &p) {
    return with_constant<4>(2 * p.a.is_by_rows + p.b.is_by_rows, [&](auto layouts) {
        constexpr bool A_BY_ROWS = layouts.value / 2, B_BY_ROWS = layouts.value % 2;
        Geometry geometry = {squares(p, SIZE), 2 * SIZE, STAGES * sizeof(Stage<SIZE, A_BY_ROWS, B_BY_ROWS>)};
        return launch(context, multiply_bf16<SIZE, A_BY_ROWS, B_BY_ROWS>, geometry, p);
    });
}

} // namespace

const char *own_gemm(rille_context *context, const Product &p) {
    TRY(check_sizes(p.m, p.n, p.k));
    if (!p.a.values.is_bf16)
        return launch(context, multiply_f32, {squares(p, F32_SIZE), THREADS, 2 * sizeof(F32Panel)}, p);
    // No square may have columns of two layers.
    bool is_large =
        (p.layers.second | p.layers.third) % 128 == 0 && takes_large_tiles(context, p.m > 64, squares(p, 128));
    return is_large ? launch_bf16<128>(context, p) : launch_bf16<64>(context, p);
}

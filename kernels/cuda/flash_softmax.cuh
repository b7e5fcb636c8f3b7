// The online softmax of flash attention's forward kernels. They share it, so they round alike.
//
// A lane has a part in two of a warp's 16 rows, and `h` picks one. Scores are in units of log 2 once they are scaled.
#pragma once

#include <cfloat>

#include "kernels/cuda/flash.cuh"

// The largest score of a row that has seen no key. It is finite, as the row's window may start in a later step.
constexpr float NO_SCORE = -FLT_MAX;

// `visible` is how many of the keys from the step's first on the row sees, or would without a window.
template <int N> DEVICE void mask_row(const Attention &p, float (&scores)[N][4], int h, int visible) {
    const int last = visible - 1 - sum_column(0);
    UNROLL
    for (int column = 0; column < 2 * N; column++) {
        if (!p.is_in_window(last - (column / 2 * 8 + column % 2)))
            scores[column / 2][2 * h + column % 2] = -INFINITY;
    }
}

template <int BLOCKS> DEVICE void scale_row(float (&out)[BLOCKS][4], int h, float factor) {
    UNROLL
    for (int column = 0; column < 2 * BLOCKS; column++)
        out[column / 2][2 * h + column % 2] *= factor;
}

// Turns a step's scores into weights, and rescales what the row has summed so far. `largest` is the row's largest
// scaled score, and `total` is the sum of this lane's weights, relative to that.
template <int N, int BLOCKS>
DEVICE void softmax_step(const Attention &p, float (&scores)[N][4], float (&out)[BLOCKS][4], int h, float &largest,
                         float &total) {
    const float scale = p.scale * LOG2_E;
    float peak = -INFINITY, sum = 0;
    UNROLL
    for (int n = 0; n < N; n++)
        peak = fmaxf(peak, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
    peak = fmaxf(largest, warp_fold<4>(peak, Larger()) * scale);
    const float factor = fast_exp2(largest - peak);
    UNROLL
    for (int column = 0; column < 2 * N; column++) {
        float &score = scores[column / 2][2 * h + column % 2];
        score = fast_exp2(fmaf(score, scale, -peak));
        sum += score;
    }
    scale_row(out, h, factor);
    total = fmaf(total, factor, sum);
    largest = peak;
}

// Divides the row by the sum of its weights, and returns its lse.
template <int BLOCKS> DEVICE float finish_row(float (&out)[BLOCKS][4], int h, float largest, float total) {
    const float sum = warp_fold<4>(total, Add());
    scale_row(out, h, 1 / sum);
    return fmaf(largest, LN_2, logf(sum));
}

// A fused product has the columns of up to three layers. The LoRA term of each has a stretch of `low` to itself.
#pragma once

#include "kernels/element.h"

// Later layers start on a multiple of this, so that no panel of columns has two.
enum { FUSION_STEP = 64 };

// Counts from 0.
PORTABLE int64_t layer_at(fused_layers layers, int64_t column) {
    return layers.third && column >= layers.third ? 2 : layers.second && column >= layers.second;
}

// How many of these columns belong to the same layer as the first.
PORTABLE int64_t left_in_layer(fused_layers layers, int64_t column, int64_t count) {
    int64_t end = column < layers.second ? layers.second : layers.third;
    return column < end ? min_i64(count, end - column) : count;
}

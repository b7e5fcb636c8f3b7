// LoRA's operands in an int8 product. The launch that quantizes x also copies them, aligned and padded with zeros, so
// that the multiplying kernel reads them in one way whatever the rank and the strides. It has no registers for more.
#pragma once

#include "kernels/cuda/int8_blocks.cuh"
#include "kernels/fusion.h"

// The terms of LoRA's sum come this many at a time, which is the depth of an mma.
constexpr int LORA_STEP = 2 * PACK;

// The copy is [steps][lines][LORA_STEP]. Its lines are the columns of `up`, and then each layer's rows of `low`.
struct Lora {
    Rows low, up;
    int64_t column_stride; // of up
    fused_layers layers;
    int rank; // 0 if there is no term
    int64_t padded_rows, padded_columns, lines;
    Floats packed;

    explicit Lora(const int8_matmul_args *args)
        : low(args->low), up(args->up), column_stride(args->up ? args->up->strides[1] : 0), layers(args->layers),
          rank(int(up.count)), padded_rows(round_up(low.count, INT8_BLOCK)),
          padded_columns(round_up(up.width, INT8_BLOCK)),
          lines(padded_columns + (layer_at(layers, up.width) + 1) * padded_rows), packed(args->low) {}

    __host__ __device__ int64_t packs() const {
        return round_up(rank, LORA_STEP) / PACK * lines;
    }
    size_t packed_bytes() const {
        return packs() * PACK * (packed.is_bf16 ? sizeof(bf16) : sizeof(float));
    }

    DEVICE void copy_pack(int64_t pack) const {
        const int64_t line = pack / 2 % lines, first = pack / 2 / lines * LORA_STEP + pack % 2 * PACK;
        float terms[PACK];
        if (line < padded_columns) {
            up.floats.read(terms, line * column_stride + first * up.stride, line < up.width ? rank - first : 0,
                           up.stride);
        } else {
            const int64_t layer = (line - padded_columns) / padded_rows, row = (line - padded_columns) % padded_rows;
            low.floats.read(terms, row * low.stride + layer * rank + first, row < low.count ? rank - first : 0);
        }
        packed.write(pack * PACK, PACK, terms);
    }

    // The first step of a line of the copy.
    template <class T> DEVICE const T *column_of_up(int64_t column) const {
        return static_cast<const T *>(packed.data) + column * LORA_STEP;
    }
    template <class T> DEVICE const T *row_of_low(int row, int64_t for_column) const {
        return column_of_up<T>(padded_columns + layer_at(layers, for_column) * padded_rows + row);
    }
};

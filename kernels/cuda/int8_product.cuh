// A product with an int8 weight, as its two kernels see it: one quantizes the rows of x, and the other multiplies.
#pragma once

#include "kernels/cuda/groups.cuh"
#include "kernels/cuda/int8_lora.cuh"

// Of a row of x. Its size also puts the same 16 bytes of eight rows into different banks of shared memory.
struct alignas(16) QuantizedBlock {
    int8_t codes[INT8_BLOCK];
    float scale; // forward has the same one all along a row
    float padding[3];
};

// Split-K: several blocks share a tile, each with a stretch of the depth.
struct Splits {
    int count;
    int64_t warps; // in all tiles, or 0 if there is no split
    int *arrivals; // for each of those warps, how many splits are done
    int4 *sums;
};

struct Int8Product {
    Rows out, x, addend;
    Lora lora;
    const uint8_t *codes;
    const float *scales;
    int64_t matrices, outputs, inputs;
    const int32_t *experts;
    int steps; // blocks of 64 along the depth
    Groups groups = {};
    QuantizedBlock *quantized = nullptr;
    int tiles_down = 0, tiles_across = 0;
    Splits splits = {};

    // The kernels take the rows of the result in order of expert. A place is a position in that order.
    DEVICE int row_at(int place) const {
        return experts ? groups.picks[place] : place;
    }

    // Blocks lie as [steps][places], so that one step of a tile is one stretch of whole cache lines.
    __host__ __device__ int64_t blocks_per_step() const {
        return round_up(out.count, 8);
    }
    DEVICE QuantizedBlock *quantized_at(int64_t step, int place) const {
        return quantized + step * blocks_per_step() + place;
    }
};

// Fills `quantized`. The same launch packs LoRA's operands, and clears the arrivals of the splits.
const char *quantize_activations(rille_context *context, const Int8Product &p, bool is_backward);

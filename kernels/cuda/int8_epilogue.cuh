// A warp's part of an int8 product, 16 M rows of 64 columns, from its scaled sums to memory.
//
// The stored format has the codes of four neighbouring columns in 16 bytes. So that a lane can load them at once, they
// go to four different mma: column c of mma number n is column 32 (n / 4) + 4 c + n % 4 of the 64. A lane's sums of a
// row are then its share of a Block.
#pragma once

#include "kernels/cuda/int8_product.cuh"
#include "kernels/cuda/tiles.cuh"

constexpr int MMA_ACROSS = INT8_BLOCK / 8;

// Where the part of the result that a block or a warp makes starts.
struct Region {
    int expert;
    int first, end; // the place of its first row, and the place after all of its expert's
    int64_t column;

    // Of a lane's row of that number.
    DEVICE int place_of(int row) const {
        return first + 8 * row + lane() / 4;
    }
    // Rows past the end read what the last one does, and are not written.
    DEVICE int readable_place_of(int row) const {
        return min(place_of(row), end - 1);
    }
};

template <int M> struct Results {
    static constexpr int ROWS = 2 * M; // of a lane, eight apart
    Block rows[ROWS];

    // The lane's sum number i of the mma at [m, n].
    DEVICE float &at(int m, int n, int i) {
        return rows[2 * m + i / 2].values[n / 4][i % 2 * 4 + n % 4];
    }

    DEVICE void apply_scales(const Int8Product &p, Region region) {
        const float *scales = p.scales + region.expert * p.outputs + region.column;
        const Pack<float> of_columns[] = {load(scales + pack_start(0), PACK), load(scales + pack_start(1), PACK)};
        UNROLL
        for (int row = 0; row < ROWS; row++) {
            float of_row = p.steps > 0 ? p.quantized_at(0, region.readable_place_of(row))->scale : 0;
            each_value([&](int half, int i) {
                rows[row].values[half][i] = rows[row].values[half][i] * of_row * of_columns[half][i];
            });
        }
    }

    DEVICE void rotate() {
        UNROLL
        for (Block &row : rows)
            row.rotate();
    }

    // Adds the other terms, and writes.
    DEVICE void finish(const Int8Product &p, Region region) {
        // One after the other, since as two branches they would take two copies of the registers.
        add_lora_bf16(p.lora, region, p.lora.packed.is_bf16 ? p.lora.rank : 0);
        add_lora_f32(p.lora, region, p.lora.packed.is_bf16 ? 0 : p.lora.rank);
        // Registers have no addresses, so to keep this a loop, the rows move up through the first two.
#pragma unroll 1
        for (int m = 0; m < M; m++) {
            if (p.addend.floats.is_bf16)
                add_addend<bf16>(p, region, m);
            else if (p.addend.floats.data)
                add_addend<float>(p, region, m);
            UNROLL
            for (int row = 0; row < 2; row++) {
                if (region.place_of(2 * m + row) < region.end)
                    p.out.write(p.row_at(region.place_of(2 * m + row)), region.column, rows[row]);
            }
            UNROLL
            for (int row = 2; row < ROWS; row++)
                rows[row - 2] = rows[row];
        }
    }

  private:
    // On tensor cores, straight from global memory.
    DEVICE void add_lora_bf16(const Lora &lora, Region region, int rank) {
        // An mma may take its terms in any order that both operands share, so a lane brings four neighbouring ones.
        const bf16 *low = lora.row_of_low<bf16>(region.place_of(0), region.column) + lane() % 4 * 4;
        const bf16 *up = lora.column_of_up<bf16>(region.column + lane() / 4 * 4) + lane() % 4 * 4;
#pragma unroll 1
        for (int first = 0; first < rank; first += LORA_STEP) {
            uint32_t left[M][4];
            UNROLL
            for (int m = 0; m < M; m++) {
                UNROLL
                for (int i = 0; i < 4; i++)
                    left[m][i] = reinterpret_cast<const uint32_t *>(low + (16 * m + i % 2 * 8) * LORA_STEP)[i / 2];
            }
            UNROLL
            for (int n = 0; n < MMA_ACROSS; n++) {
                const uint2 right = *reinterpret_cast<const uint2 *>(up + (n / 4 * HALF_BLOCK + n % 4) * LORA_STEP);
                // Tensor cores round towards zero, which would bias a long sum. So they sum only this step.
                float sums[M][4] = {};
                UNROLL
                for (int m = 0; m < M; m++)
                    mma(sums[m], left[m], right.x, right.y);
                each_sum<M, 1>([&](int m, int, int i) { at(m, n, i) += sums[m][i]; });
            }
            low += lora.lines * LORA_STEP;
            up += lora.lines * LORA_STEP;
        }
    }

    DEVICE void add_lora_f32(const Lora &lora, Region region, int rank) {
        const float *low = lora.row_of_low<float>(region.place_of(0), region.column);
        const float *up = lora.column_of_up<float>(region.column + pack_start(0));
#pragma unroll 1
        for (int term = 0; term < rank; term++) {
            const int64_t start = term / LORA_STEP * LORA_STEP * lora.lines + term % LORA_STEP;
            UNROLL
            for (int row = 0; row < ROWS; row++) {
                each_value([&](int half, int i) {
                    float &sum = rows[row].values[half][i];
                    sum = fmaf(low[start + 8 * row * LORA_STEP], up[start + (half * HALF_BLOCK + i) * LORA_STEP], sum);
                });
            }
        }
    }

    // To the first two rows, which are those of mma number m by now. Their four loads are under way together.
    template <class T> DEVICE void add_addend(const Int8Product &p, Region region, int m) {
        const T *addend = static_cast<const T *>(p.addend.floats.data);
        Pack<T> packs[2][2];
        UNROLL
        for (int row = 0; row < 2; row++) {
            const T *from = addend + p.row_at(region.readable_place_of(2 * m + row)) * p.addend.stride;
            UNROLL
            for (int half = 0; half < 2; half++) {
                const int64_t column = region.column + pack_start(half);
                packs[row][half] = load(from + column, p.out.width - column);
            }
        }
        UNROLL
        for (int row = 0; row < 2; row++)
            each_value([&](int half, int i) { rows[row].values[half][i] += packs[row][half][i]; });
    }
};

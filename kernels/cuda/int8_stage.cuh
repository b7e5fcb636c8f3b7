// One stage of an int8 product's pipeline: a block of 64 along the depth, in shared memory, and its mma.
#pragma once

#include "kernels/cuda/int8_epilogue.cuh"

// Treats the words as the rows of a 4 × 4 matrix of bytes.
DEVICE uint4 transposed_bytes(uint4 rows) {
    uint32_t upper_left = __byte_perm(rows.x, rows.y, 0x5140), upper_right = __byte_perm(rows.x, rows.y, 0x7362);
    uint32_t lower_left = __byte_perm(rows.z, rows.w, 0x5140), lower_right = __byte_perm(rows.z, rows.w, 0x7362);
    return {__byte_perm(upper_left, lower_left, 0x5410), __byte_perm(upper_left, lower_left, 0x7632),
            __byte_perm(upper_right, lower_right, 0x5410), __byte_perm(upper_right, lower_right, 0x7632)};
}

// The codes of 64 inputs and 64 outputs, in their stored order. 16 bytes hold four inputs of four outputs.
template <bool BACKWARD> struct CodeSquare {
    static constexpr int SIDE = INT8_BLOCK / 4;
    // The padding puts what eight lanes load at once into different banks.
    uint4 at[SIDE][SIDE + (BACKWARD ? 4 : 2)];

    // The lane's register of each mma's right operand, for that 16 of the depth.
    DEVICE void read(uint32_t (&to)[MMA_ACROSS], int quarter) const {
        UNROLL
        for (int n = 0; n < MMA_ACROSS; n += 4) {
            const int depth = 4 * quarter + lane() % 4, column = 2 * n + lane() / 4;
            const uint4 words = BACKWARD ? transposed_bytes(at[column][depth]) : at[depth][column];
            to[n] = words.x ^ BIASES;
            to[n + 1] = words.y ^ BIASES;
            to[n + 2] = words.z ^ BIASES;
            to[n + 3] = words.w ^ BIASES;
        }
    }
};

// The operands of 16 × 8 sums, over a whole stage.
struct Operands {
    const uint32_t (&left)[2][4];
    uint32_t right[4];

    DEVICE void add_to(int (&sums)[4]) const {
        mma_int8(sums, left[0], right[0], right[1]);
        mma_int8(sums, left[1], right[2], right[3]);
    }
};

template <class Tiling, bool BACKWARD> struct Int8Stage {
    static constexpr int M = Tiling::M;
    QuantizedBlock rows[Tiling::ROWS];
    CodeSquare<BACKWARD> squares[Tiling::WARPS_ACROSS];

    // Both take the number of rows that the warp has left. Forward has one scale for a row, so its sums stay integers.
    DEVICE void add_product(int (&sums)[M][MMA_ACROSS][4], int count) const {
        each_mma(count, [&](int m, int n, const Operands &operands) { operands.add_to(sums[m][n]); });
    }

    // Backward has a scale for each stage. Converting integers is slow, so the sums start from the bits of 1.5 · 2^23.
    // They stay within 2^20 of that, where a float's bits count in ones.
    DEVICE void add_product(Results<M> &results, int count) const {
        constexpr int START_BITS = 0x4b400000;
        constexpr float START = 0x1.8p23f;
        each_mma(count, [&](int m, int n, const Operands &operands) {
            int sums[4] = {START_BITS, START_BITS, START_BITS, START_BITS};
            operands.add_to(sums);
            UNROLL
            for (int i = 0; i < 4; i++) {
                float scale = rows[Tiling::down() + 16 * m + sum_row(i)].scale;
                results.at(m, n, i) = fmaf(__uint_as_float(sums[i]) - START, scale, results.at(m, n, i));
            }
        });
    }

  private:
    // Calls visit(m, n, operands) for each 16 × 8 of the warp's sums.
    template <class Visit> DEVICE void each_mma(int count, Visit visit) const {
        uint32_t right[4][MMA_ACROSS];
        UNROLL
        for (int quarter = 0; quarter < 4; quarter++)
            squares[Tiling::across()].read(right[quarter], quarter);
        UNROLL
        for (int m = 0; m < M; m++) {
            // Besides sparing a few rows the work, this keeps ptxas from starting so many mma that their sums spill.
            if (m > 0 && 16 * m >= count)
                return;
            const int8_t *row = rows[Tiling::down() + 16 * m + lane() % 16].codes + lane() / 16 * 16;
            uint32_t left[2][4];
            load_matrices(left[0], row);
            load_matrices(left[1], row + 32);
            UNROLL
            for (int n = 0; n < MMA_ACROSS; n++)
                visit(m, n, Operands{left, {right[0][n], right[1][n], right[2][n], right[3][n]}});
        }
    }
};

// A thread's copies into the stages, step after step, in pieces of 16 bytes. All threads share the tile's rows, and
// the two warps that multiply a square share that. What lies outside the result is left as it was, since it meets only
// sums that are not written.
template <class Tiling, bool BACKWARD> struct Fetcher {
    static constexpr int ROW_PIECES = sizeof(QuantizedBlock) / 16, SIDE = CodeSquare<BACKWARD>::SIDE;
    const uint4 *rows, *codes;
    int64_t rows_stride, codes_stride;
    int row_pieces;
    bool has_square;

    DEVICE Fetcher(const Int8Product &p, Region tile, int first_step) {
        const int64_t column = tile.column + Tiling::across() * INT8_BLOCK, depth = int64_t(first_step) * INT8_BLOCK;
        const int64_t output = tile.expert * p.outputs + (BACKWARD ? depth : column), input = BACKWARD ? column : depth;
        rows = reinterpret_cast<const uint4 *>(p.quantized_at(first_step, tile.first)) + threadIdx.x;
        codes = reinterpret_cast<const uint4 *>(p.codes + code_offset(p.inputs, output, input)) + piece_of_square();
        rows_stride = p.blocks_per_step() * ROW_PIECES;
        codes_stride = (BACKWARD ? code_offset(p.inputs, INT8_BLOCK, 0) : code_offset(p.inputs, 0, INT8_BLOCK)) / 16;
        row_pieces = min(Tiling::ROWS, tile.end - tile.first) * ROW_PIECES;
        has_square = column < p.out.width;
    }

    DEVICE void fetch_next(Int8Stage<Tiling, BACKWARD> &stage) {
        uint4 *to_rows = reinterpret_cast<uint4 *>(stage.rows) + threadIdx.x;
        UNROLL
        for (int first = 0; first < Tiling::ROWS * ROW_PIECES; first += Tiling::THREADS) {
            if (first + int(threadIdx.x) < row_pieces)
                copy_async(to_rows + first, rows + first, 16);
        }
        if (has_square) {
            const unsigned line = piece_of_square() / SIDE, along = piece_of_square() % SIDE;
            UNROLL
            for (int first = 0; first < SIDE; first += 2 * WARP / SIDE)
                copy_async(&stage.squares[Tiling::across()].at[first + line][along], codes + first * SIDE, 16);
        }
        rows += rows_stride;
        codes += codes_stride;
    }

  private:
    DEVICE static unsigned piece_of_square() {
        return warp() / Tiling::WARPS_ACROSS * WARP + lane();
    }
};

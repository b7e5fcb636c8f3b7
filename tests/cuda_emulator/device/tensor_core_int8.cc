// mma.m16n8k32 on signed bytes, by the formulas of "Matrix Fragments for mma.m16n8k32" in the PTX ISA. A lane's
// elements count from the low byte of its first register.
#include "device.h"

namespace emulator {
namespace {

constexpr int M = 16, N = 8, K = 32;

int8_t a_elements[WARP_SIZE][16], b_elements[WARP_SIZE][8];
int c_elements[WARP_SIZE][4], d_elements[WARP_SIZE][4];

void multiply() {
    int8_t a_rows[M][K], b_columns[N][K];
    for (int l = 0; l < WARP_SIZE; l++) {
        int group = l >> 2, in_group = l % 4;
        for (int i = 0; i < 16; i++) {
            int row = i < 4 || (8 <= i && i < 12) ? group : group + 8;
            a_rows[row][in_group * 4 + (i & 3) + (i < 8 ? 0 : 16)] = a_elements[l][i];
        }
        for (int i = 0; i < 8; i++)
            b_columns[group][in_group * 4 + (i & 3) + (i < 4 ? 0 : 16)] = b_elements[l][i];
    }
    for (int l = 0; l < WARP_SIZE; l++)
        for (int i = 0; i < 4; i++) {
            int row = (l >> 2) + (i < 2 ? 0 : 8), column = l % 4 * 2 + (i & 1), sum = 0;
            for (int k = 0; k < K; k++)
                sum += a_rows[row][k] * b_columns[column][k];
            // Hardware wraps in silence, which no kernel wants.
            if (__builtin_add_overflow(c_elements[l][i], sum, &d_elements[l][i]))
                fail("mma: the sum at [%d, %d] overflows 32 bits", row, column);
        }
}

} // namespace
} // namespace emulator

using namespace emulator;

void mma_int8(int (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site) {
    const uint32_t b[] = {b0, b1};
    memcpy(a_elements[lane()], a, sizeof a);
    memcpy(b_elements[lane()], b, sizeof b);
    memcpy(c_elements[lane()], sum, sizeof sum);
    meet_warp(multiply, site);
    memcpy(sum, d_elements[lane()], sizeof sum);
}

# Several faults, of which the variable PLANTED picks one.
s/^#include "kernels\/cuda\/int8_splits.cuh"$/#define PLANTED(fault) (strcmp(getenv("PLANTED"), fault) == 0)\n&/
# A dropped barrier: warps read a stage that others may not have filled.
s/__syncthreads(); \/\/ this step's stage/if (!PLANTED("barrier")) &/
# A wait for one group of copies too few.
s/wait_for_copies<STAGES - 2>();/PLANTED("wait") ? wait_for_copies<STAGES - 1>() : &/
# No split of a depth whose sums outgrow 32 bits.
s/return int(ceil_div(p.steps, MOST_STEPS))/return PLANTED("overflow") ? 1 : int(ceil_div(p.steps, MOST_STEPS))/
# Large tiles alone are off by one rounding.
s/^    results.rotate();$/& if (PLANTED("tiles") \&\& Tiling::M == LargeTiles::M) results.at(0, 0, 0) *= 1 + 0x1p-23f;/

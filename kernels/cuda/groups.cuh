// A mixture's picks in order of expert, so that each tile of a product's rows meets one matrix.
#pragma once

#include "kernels/cuda/launch.cuh"

// Expert e has the places from starts[e] to starts[e + 1], with its picks in order and their rows of x. Stray picks
// come after the last expert's.
struct Groups {
    int32_t *starts, *picks, *rows;

    static size_t bytes(int64_t pick_count, int64_t count) {
        return (count + 1 + 2 * pick_count) * sizeof(int32_t);
    }

    // An upper bound on the tiles of `size` rows. Expert e has those from `first_tile` on: enough, and in order.
    static int64_t most_tiles(int64_t pick_count, int64_t count, int size) {
        return count == 0 ? 0 : pick_count / size + count;
    }
    DEVICE int first_tile(int expert, int size) const {
        return starts[expert] / size + expert;
    }

    DEVICE int expert_of(int tile, int count, int size) const {
        int expert = 0;
        for (int beyond = count; beyond - expert > 1;) {
            int middle = (expert + beyond) / 2;
            (first_tile(middle, size) <= tile ? expert : beyond) = middle;
        }
        return expert;
    }
};

// Among `count` experts. `memory` has Groups::bytes, and stray picks are reported in the name of the kernel `slot`.
const char *sort_by_expert(rille_context *context, int slot, tensor x, tensor experts, int64_t count, void *memory,
                           Groups &groups);

// The branches of a trie, which only the device can read.
#pragma once

#include "kernels/branches.h"
#include "kernels/cuda/packs.cuh"

struct Branches {
    rille_view list;
    int64_t rows, slots;
    Reporter reporter;

    __host__ __device__ int64_t count() const {
        return list.shape[0];
    }

    // One with a flaw is reported, and has neither rows nor slots.
    DEVICE branch operator[](int64_t index) const {
        branch b = branch_at(&list, index);
        flaw found = branch_flaw(b, rows, slots);
        reporter.report(found);
        return found ? branch{0, 0, -1, -1, b.follows} : b;
    }

    // Visits the tree that starts at `root`, if one does.
    template <class Visit> DEVICE void each_of_tree(int64_t root, bool is_reversed, Visit visit) const {
        for (int64_t i = root, end = tree_end(&list, root); i < end; i++)
            visit((*this)[is_reversed ? end - 1 - (i - root) : i]);
    }
};

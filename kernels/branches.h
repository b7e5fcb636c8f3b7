// Reading the branches of a trie.
#pragma once

#include "kernels/element.h"

PORTABLE branch branch_at(tensor branches, int64_t index) {
    return ((const branch *)branches->data)[index];
}

// One past the last branch of the tree that starts at `root`; `root` itself if none starts there.
PORTABLE int64_t tree_end(tensor branches, int64_t root) {
    if (root > 0 && branch_at(branches, root).follows)
        return root;
    int64_t end = root + 1;
    while (end < branches->shape[0] && branch_at(branches, end).follows)
        end++;
    return end;
}

static inline int64_t longest_branch(tensor branches) {
    int64_t rows = 0;
    for (int64_t i = 0; i < branches->shape[0]; i++)
        rows = max_i64(rows, branch_at(branches, i).rows);
    return rows;
}

// Where the query and the key of a value head start.
static inline int64_t delta_key_offset(const delta_inputs *in, int64_t row, int64_t head) {
    int64_t key_heads = in->k->shape[1];
    return (row * key_heads + head / (in->v->shape[1] / key_heads)) * last_size(in->k);
}

// Every token goes through the same arithmetic on an f32 state, so its bits do not depend on where branches end.
#include "kernels/cuda/delta_rule.cuh"

namespace {

struct DeltaForward {
    DeltaRule in;
    Floats out;
};

__global__ void __launch_bounds__(DELTA_THREADS) run_trees(const __grid_constant__ DeltaForward p) {
    Line<COLUMNS> column(p.in);
    p.in.branches.each_of_tree(column.branch_index, false, [&](branch b) {
        column.start_from(p.in.states, b.source);
        column.each_token<QUERY + 1>(b, false, [&](const auto &token, int64_t place) {
            advance(column, token);
            float out = column.dot(token.vectors[QUERY]);
            if (column.writes())
                p.out.set(place, out);
        });
        column.each_stored(p.in.states, b.target, [](float element, float &stored) { stored = element; });
    });
}

} // namespace

CUDA_BODY(delta_rule) {
    DeltaForward p = {{context, args->in, SLOT_delta_rule}, args->out};
    TRY(p.in.check_sizes());
    return launch(context, run_trees, block_for_each_slice<COLUMNS, QUERY + 1>(p.in), p);
}

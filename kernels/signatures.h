// Every built-in kernel: its signature, which the checked entry enforces, and the struct that its bodies read.
// include/rille_kernel.h explains the notation.
#pragma once

#include "rille_kernel.h"

typedef const rille_view *tensor;

// ---- Element-wise. Operands have one shape; broadcasting is a stride of 0.

// Floats become integers by truncation and saturate; NaN becomes 0.
#define copy_signature "out: inout strided any[...], x: strided any[...]"
typedef struct {
    tensor out, x;
} copy_args;

#define unary_signature                                                                                                \
    "x: strided T[...], op: exp|log|log1p|expm1|sqrt|sin|cos|tanh|erf|floor|ceil|round|sigmoid|logsigmoid|softplus"    \
    "|silu|gelu|gelu_slope -> y: T[...]"
// clang-format off
enum {
    OP_EXP, OP_LOG, OP_LOG1P, OP_EXPM1, OP_SQRT, OP_SIN, OP_COS, OP_TANH, OP_ERF, OP_FLOOR, OP_CEIL, OP_ROUND,
    OP_SIGMOID, OP_LOGSIGMOID, OP_SOFTPLUS, OP_SILU, OP_GELU, OP_GELU_SLOPE
};
// clang-format on
typedef struct {
    tensor x;
    int64_t op;
    tensor y;
} unary_args;

// Computes in f32 if any of the three is floating, and otherwise in i64. Comparisons give 0 or 1.
#define binary_signature                                                                                               \
    "out: inout strided any[...], a: strided any[...], b: strided any[...],"                                           \
    " op: add|sub|mul|div|pow|maximum|minimum|eq|ne|lt|le"
enum { OP_ADD, OP_SUB, OP_MUL, OP_DIV, OP_POW, OP_MAXIMUM, OP_MINIMUM, OP_EQ, OP_NE, OP_LT, OP_LE };
typedef struct {
    tensor out, a, b;
    int64_t op;
} binary_args;

#define gelu_backward_signature "dy: T[...], x: T[...] -> dx: T[...]"
typedef struct {
    tensor dy, x, dx;
} gelu_backward_args;

#define where_signature "condition: strided bool[...], a: strided E[...], b: strided E[...] -> y: E[...]"
typedef struct {
    tensor condition, a, b, y;
} where_args;

// Element i depends on the seed, the stream and i alone.
#define random_signature "out: inout T[...], seed: integer, stream: integer, distribution: uniform|normal"
enum { DISTRIBUTION_UNIFORM, DISTRIBUTION_NORMAL };
typedef struct {
    tensor out;
    int64_t seed, stream, distribution;
} random_args;

// ---- Along one dimension, R, with all dimensions before it folded into A and all after it into B.

// NaN wins max and min; of equal extremes the first counts. Over nothing, max is -inf and argmax is 0.
#define reduce_signature "out: inout any[A, B], x: any[A, R, B], op: sum|sum_squares|max|min|argmax|argmin"
enum { OP_SUM, OP_SUM_SQUARES, OP_MAX, OP_MIN, OP_ARGMAX, OP_ARGMIN };
typedef struct {
    tensor out, x;
    int64_t op;
} reduce_args;

// y[a, n, b] = x[a, index[a, n, b], b]
#define gather_signature "x: E[A, R, B], index: strided i32[A, N, B] < R -> y: E[A, N, B]"
typedef struct {
    tensor x, index, y;
} gather_args;

// out[a, index[a, n, b], b] = x[a, n, b], or +=, in order of n.
#define scatter_signature                                                                                              \
    "out: inout any[A, R, B], index: strided i32[A, N, B] < R, x: rows any[A, N, B], mode: set|add"
enum { SCATTER_SET, SCATTER_ADD };
typedef struct {
    tensor out, index, x;
    int64_t mode;
} scatter_args;

// ---- Matrices

// Where the later layers of a fused product start, or 0: see kernels/fusion.h.
#define FUSED_LAYERS " second: integer?, third: integer?"
typedef struct {
    int64_t second, third;
} fused_layers;

// out = addend + low · up + a · b, where the second term is LoRA's. The addend may be `out` itself. Alone,
// a · b may have a scale, of which 0 means none. A row's bits do not depend on the other rows, unless `is_backward`
// lets a GPU choose by their number.
#define matmul_signature                                                                                               \
    "out: inout rows U[B, M, N], a: strided T[B, M, K], b: strided T[B, K, N], addend: rows V[B, M, N]?,"              \
    " low: T[B, M, W]?, up: strided T[B, L, N]?," FUSED_LAYERS ", scale: number?, is_backward: boolean?"
typedef struct {
    tensor out, a, b, addend, low, up;
    fused_layers layers;
    double scale;
    int64_t is_backward;
} matmul_args;

// ---- Frozen matrices as int8, in the format of kernels/int8.h. N and K are their sizes rounded up to a multiple
// of 64.

#define int8_quantize_signature "codes: inout u8[N, K], scales: inout f32[N], weight: rows T[C, D]"
typedef struct {
    tensor codes, scales, weight;
} int8_quantize_args;

// The matrix's rows as floats again, as for an embedding.
#define int8_rows_signature "out: inout T[M, D], codes: u8[N, K], scales: f32[N], ids: i32[M] < N"
typedef struct {
    tensor out, codes, scales, ids;
} int8_rows_args;

// out = addend + x · Wᵀ + low · up, the last being LoRA's term. x is quantized with one scale for each row. Backward
// has x · W, and a scale for each 64 elements. `experts` picks among several matrices, as in grouped_matmul.
#define int8_matmul_signature                                                                                          \
    "out: inout rows U[M, C], x: rows T[R, D], codes: u8[X, N, K], scales: f32[X, N], backward: boolean,"              \
    " experts: i32[M]? < X, addend: rows V[M, C]?, low: T[M, W]?, up: strided T[L, C]?," FUSED_LAYERS
typedef struct {
    tensor out, x, codes, scales;
    int64_t backward;
    tensor experts, addend, low, up;
    fused_layers layers;
} int8_matmul_args;

// ---- Layers, on N tokens of width D. Gradients of weights are added to their f32 buffers.

// Scales by offset + weight, a sum that bf16 would round.
#define rms_norm_signature "x: T[..., D], weight: T[D], eps: number, offset: number? -> y: T[..., D], rstd: f32[...]"
typedef struct {
    tensor x, weight;
    double eps, offset;
    tensor y, rstd;
} rms_norm_args;

#define rms_norm_backward_signature                                                                                    \
    "dweight: inout f32[D]?, dy: T[..., D], x: T[..., D], weight: T[D], rstd: f32[...], offset: number?"               \
    " -> dx: T[..., D]"
typedef struct {
    tensor dweight, dy, x, weight, rstd;
    double offset;
    tensor dx;
} rms_norm_backward_args;

#define layer_norm_signature                                                                                           \
    "x: T[..., D], weight: T[D], bias: T[D], eps: number -> y: T[..., D], mean: f32[...], rstd: f32[...]"
typedef struct {
    tensor x, weight, bias;
    double eps;
    tensor y, mean, rstd;
} layer_norm_args;

#define layer_norm_backward_signature                                                                                  \
    "dweight: inout f32[D]?, dy: T[..., D], x: T[..., D], weight: T[D], mean: f32[...], rstd: f32[...]"                \
    " -> dx: T[..., D]"
typedef struct {
    tensor dweight, dy, x, weight, mean, rstd, dx;
} layer_norm_backward_args;

// Turns each pair (x[i], x[i + F]) of each head by its angle, and copies what follows the first 2 F elements. The
// inverse is also the backward pass.
#define rope_signature "x: rows T[N, H, D], cos: f32[N, F], sin: f32[N, F], inverse: boolean -> y: T[N, H, D]"
typedef struct {
    tensor x, cos, sin;
    int64_t inverse;
    tensor y;
} rope_args;

// Gives the queries turned, and writes the turned keys and the values into their slots of a KV cache. Without angles,
// nothing turns. What a slot holds is undefined if several tokens name it.
#define rope_store_signature                                                                                           \
    "keys: inout T[G, S, D], values: inout T[G, S, D], slots: i32[N] < S, q: rows T[N, H, D], k: rows T[N, G, D],"     \
    " v: rows T[N, G, D], cos: f32[N, F]?, sin: f32[N, F]? -> y: T[N, H, D]"
typedef struct {
    tensor keys, values, slots, q, k, v, cos, sin, y;
} rope_store_args;

// y = silu(gate) * up
#define swiglu_signature "gate: rows T[N, D], up: rows T[N, D] -> y: T[N, D]"
typedef struct {
    tensor gate, up, y;
} swiglu_args;

#define swiglu_backward_signature "dy: T[N, D], gate: rows T[N, D], up: rows T[N, D] -> dgate: T[N, D], dup: T[N, D]"
typedef struct {
    tensor dy, gate, up, dgate, dup;
} swiglu_backward_args;

// y = gelu(gate) * up
#define geglu_signature swiglu_signature
typedef swiglu_args geglu_args;

#define geglu_backward_signature swiglu_backward_signature
typedef swiglu_backward_args geglu_backward_args;

// ---- Layers of diffusion transformers, on B samples of S tokens

// Layer norm in which each sample has a weight and a bias of its own.
#define adaptive_norm_signature                                                                                        \
    "x: T[B, S, D], weight: T[B, D], bias: T[B, D], eps: number -> y: T[B, S, D], mean: f32[B, S], rstd: f32[B, S]"
typedef layer_norm_args adaptive_norm_args;

#define adaptive_norm_backward_signature                                                                               \
    "dweight: inout f32[B, D]?, dy: T[B, S, D], x: T[B, S, D], weight: T[B, D], mean: f32[B, S], rstd: f32[B, S]"      \
    " -> dx: T[B, S, D]"
typedef layer_norm_backward_args adaptive_norm_backward_args;

// y = residual + gate * x, with one gate for all of a sample's tokens.
#define gated_add_signature "residual: T[B, S, D], gate: T[B, D], x: T[B, S, D] -> y: T[B, S, D]"
typedef struct {
    tensor residual, gate, x, y;
} gated_add_args;

#define gated_add_backward_signature "dy: T[B, S, D], gate: T[B, D], x: T[B, S, D] -> dgate: f32[B, D], dx: T[B, S, D]"
typedef struct {
    tensor dy, gate, x, dgate, dx;
} gated_add_backward_args;

// n = the RMS norm of each head; y[i] = n[i] cos[i] + n[j] sin[i], where j is i's neighbour: 1 for 0, and 0 for 1.
// That turns each pair of neighbours, given its cosine twice, and its sine first negated and then as it is.
#define norm_rope_signature                                                                                            \
    "x: T[B, S, H, D], weight: T[D], cos: f32[S, D], sin: f32[S, D], eps: number"                                      \
    " -> y: T[B, S, H, D], rstd: f32[B, S, H]"
typedef struct {
    tensor x, weight, cos, sin;
    double eps;
    tensor y, rstd;
} norm_rope_args;

// The weight's gradient comes per token; the caller adds those up.
#define norm_rope_backward_signature                                                                                   \
    "dy: T[B, S, H, D], x: T[B, S, H, D], weight: T[D], cos: f32[S, D], sin: f32[S, D], rstd: f32[B, S, H]"            \
    " -> dx: T[B, S, H, D], dweights: f32[B, S, D]"
typedef struct {
    tensor dy, x, weight, cos, sin, rstd, dx, dweights;
} norm_rope_backward_args;

// ---- Windows of R × S pixels in B pictures of H × W pixels and C channels, counted by picture, row and column

// Copies the N windows from number `first` on, with zeros for the padding: im2col.
#define unfold_signature                                                                                               \
    "windows: inout T[N, R, S, C], pictures: T[B, H, W, C], first: integer, stride: integer, padding: integer"
typedef struct {
    tensor windows, pictures;
    int64_t first, stride, padding;
} unfold_args;

// Its backward: adds each element of the windows to its pixel.
#define fold_signature                                                                                                 \
    "windows: T[N, R, S, C], pictures: inout f32[B, H, W, C], first: integer, stride: integer, padding: integer"
typedef unfold_args fold_args;

// ---- Attention: S queries with H heads on K key rows with G heads. One kernel serves training, prefill and decode.

// The next `queries` queries attend to `keys` keys. Key j is row first_key + j, or with key_rows, row
// key_rows[first_key + j]: that is how sequences share a prefix, and how the paged cache is read. When causal, the
// queries are the last positions of the keys. Segments cover all queries in order, and apply to each of B entries.
// Under a sliding window, which needs `causal`, a query sees only that many keys, its own among them.
// Entries of key_rows that a segment lists must be from 0 to K - 1. The others are never read, and may hold anything.
typedef struct {
    int32_t first_query, queries, first_key, keys;
} segment;

#define ATTENTION_INPUTS                                                                                               \
    "q: rows T[B, S, H, D], k: rows T[B, K, G, D], v: rows T[B, K, G, D], segments: i32[N, 4],"                        \
    " key_rows: i32[R]?, scale: number, causal: boolean, window: integer?"
typedef struct {
    tensor q, k, v, segments, key_rows;
    double scale;
    int64_t causal, window;
} attention_inputs;

#define attention_signature ATTENTION_INPUTS " -> out: T[B, S, H, D], lse: f32[B, S, H]"
typedef struct {
    attention_inputs in;
    tensor out, lse;
} attention_args;

// dk and dv come per query head, so that heads need no shared sums; the caller adds up each group.
#define attention_backward_signature                                                                                   \
    ATTENTION_INPUTS ", out: T[B, S, H, D], lse: f32[B, S, H], dout: T[B, S, H, D]"                                    \
                     " -> dq: T[B, S, H, D], dk: f32[B, K, H, D], dv: f32[B, K, H, D]"
typedef struct {
    attention_inputs in;
    tensor out, lse, dout, dq, dk, dv;
} attention_backward_args;

// ---- Layers that carry a state along a sequence. N rows form a trie, which is cut into B branches at its forks.

// A branch goes through adjacent rows. It starts from the state in slot `source` of Z, or from zeros if that is -1, and
// leaves its own in slot `target`, unless that is -1. The two may be one slot, if no other branch reads it.
// A branch that needs another's target comes after it, and it and all between them have `follows` set. So one that
// does not starts a tree, and trees are independent. Branches cover each row once.
// Backward takes the slots as forward left them, so there each slot is the target of at most one branch, which does not
// read it, and belongs to one tree.
typedef struct {
    int32_t first_row, rows, source, target, follows;
} branch;

// A causal convolution of each of C channels with its own K taps, the last of which is for the row itself. The state
// is the P = K - 1 latest inputs, oldest first.
#define short_conv_signature                                                                                           \
    "tails: inout T[Z, P, C], x: T[N, C], weight: T[C, K], branches: i32[B, 5], bias: T[C]? -> y: T[N, C]"
typedef struct {
    tensor tails, x, weight, branches;
} conv_inputs;

typedef struct {
    conv_inputs in;
    tensor bias, y;
} short_conv_args;

#define short_conv_backward_signature                                                                                  \
    "tails: T[Z, P, C], x: T[N, C], weight: T[C, K], branches: i32[B, 5], dy: T[N, C], dweight: inout f32[C, K]?"      \
    " -> dx: T[N, C]"
typedef struct {
    conv_inputs in;
    tensor dy, dweight, dx;
} short_conv_backward_args;

// The gated delta rule (Yang et al. 2024), for H heads whose queries and keys come from G. For each row in turn:
// S = exp(decay) S;  S += k (beta (v - kᵀ S))ᵀ;  out = qᵀ S. Forward never goes by chunks, which would round otherwise.
#define DELTA_INPUTS                                                                                                   \
    " f32[Z, H, K, D], q: T[N, G, K], k: T[N, G, K], v: T[N, H, D], decay: f32[N, H], beta: f32[N, H],"                \
    " branches: i32[B, 5]"
typedef struct {
    tensor states, q, k, v, decay, beta, branches;
} delta_inputs;

#define delta_rule_signature "states: inout" DELTA_INPUTS " -> out: T[N, H, D]"
typedef struct {
    delta_inputs in;
    tensor out;
} delta_rule_args;

// dq and dk come per head of H; the caller adds up each group.
#define delta_rule_backward_signature                                                                                  \
    "states:" DELTA_INPUTS ", dout: T[N, H, D]"                                                                        \
    " -> dq: f32[N, H, K], dk: f32[N, H, K], dv: T[N, H, D], ddecay: f32[N, H], dbeta: f32[N, H]"
typedef struct {
    delta_inputs in;
    tensor dout, dq, dk, dv, ddecay, dbeta;
} delta_rule_backward_args;

// ---- Mixtures of X experts, of which each token picks K. No expert has a limit on its tokens.

// The picks are the K largest logits, in falling order; of equal ones the first counts. Their weights are the softmax
// over all logits or, to normalize, over those alone. Picks stay in range whatever the logits are.
#define route_signature "experts: inout i32[N, K], logits: T[N, X], normalize: boolean -> weights: f32[N, K]"
typedef struct {
    tensor experts, logits;
    int64_t normalize;
    tensor weights;
} route_args;

#define route_backward_signature                                                                                       \
    "experts: i32[N, K] < X, logits: T[N, X], normalize: boolean, weights: f32[N, K], dweights: f32[N, K]"             \
    " -> dlogits: T[N, X]"
typedef struct {
    route_args forward;
    tensor dweights, dlogits;
} route_backward_args;

// y[m] = x[m / (M / R)] · weights[experts[m]], so each row of x serves M / R picks in succession. As in matmul, a row's
// bits do not depend on the others.
#define grouped_matmul_signature "x: T[R, K], experts: i32[M] < X, weights: strided T[X, K, N] -> y: T[M, N]"
typedef struct {
    tensor x, experts, weights, y;
} grouped_matmul_args;

// dweights[experts[m]] += dy[m]ᵀ · x[m / (M / R)], in order of m. That is for weights that are stored transposed.
#define grouped_outer_signature "x: T[R, K], experts: i32[M] < X, dweights: inout f32[X, N, K], dy: T[M, N]"
typedef struct {
    tensor x, experts, dweights, dy;
} grouped_outer_args;

// ---- Logits of N tokens over a vocabulary of V

// Of softmax(logits / temperature). A row's scale is its largest logit, and the log-prob that goes with that.
#define token_logprobs_signature                                                                                       \
    "logits: f32[N, V], targets: i32[N] < V, temperature: strided f32[N]"                                              \
    " -> logprobs: f32[N], entropy: f32[N], scale: f32[N, 2]"
typedef struct {
    tensor logits, targets, temperature, logprobs, entropy, scale;
} token_logprobs_args;

// For the V tokens from `first_id` on: with forward's results, any part of the vocabulary can go by itself.
#define token_logprobs_backward_signature                                                                              \
    "dlogits: inout T[N, V], logits: rows f32[N, V], first_id: integer, targets: i32[N], temperature: strided f32[N]," \
    " entropy: f32[N], scale: f32[N, 2], dlogprobs: f32[N], dentropy: f32[N]?"
typedef struct {
    tensor dlogits, logits;
    int64_t first_id;
    tensor targets, temperature, entropy, scale, dlogprobs, dentropy;
} token_logprobs_backward_args;

// Between p = softmax(student / temperature) and q, the same of the teacher. A beta of 0 gives KL(q ‖ p), 1 gives
// KL(p ‖ q), and one between them beta KL(q ‖ m) + (1 - beta) KL(p ‖ m), where m = (1 - beta) p + beta q. `kl` is
// always KL(p ‖ q). Equal rows give exactly 0.
#define divergence_signature                                                                                           \
    "student: f32[N, V], teacher: f32[N, V], beta: number, temperature: number"                                        \
    " -> divergence: f32[N], kl: f32[N], statistics: f32[N, 5]"
typedef struct {
    tensor student, teacher;
    double beta, temperature;
    tensor divergence, kl, statistics;
} divergence_args;

// A row of `statistics`. Each pair is a scale, as token_logprobs gives it.
typedef struct {
    float student_largest, student_logprob, teacher_largest, teacher_logprob;
    float mean_log_ratio; // KL(p ‖ m), which is KL(p ‖ q) at a beta of 1, and 0 at a beta of 0
} divergence_statistics;

// For the student's logits. With forward's statistics, any part of the vocabulary can go by itself.
#define divergence_backward_signature                                                                                  \
    "dstudent: inout T[N, V], student: rows f32[N, V], teacher: rows f32[N, V], beta: number, temperature: number,"    \
    " statistics: f32[N, 5], ddivergence: f32[N]"
typedef struct {
    tensor dstudent, student, teacher;
    double beta, temperature;
    tensor statistics, ddivergence;
} divergence_backward_args;

// Temperature 0 is greedy, and a top_k or min_p of 0 is no limit. Top-k applies first, then top-p, then min-p, which
// keeps a token that is at least min_p times as likely as the likeliest. A row's stream is a Philox seed and four
// 32-bit counter words. Its first uniform number picks, in order of id, from what top-k and min-p keep. While top-p
// does not keep the pick, the next number picks from the tokens that rank before it. That needs no sort, and the
// distribution is exact.
#define sample_signature                                                                                               \
    "logits: f32[N, V], temperature: strided f32[N], top_p: strided f32[N], top_k: strided i32[N],"                    \
    " min_p: strided f32[N], streams: i64[N, 5] -> ids: i32[N]"
typedef struct {
    tensor logits, temperature, top_p, top_k, min_p, streams, ids;
} sample_args;
#define NO_FINITE_MAXIMUM "a row of logits holds NaN or +inf, or nothing but -inf"

// ---- Reinforcement learning

// Generalised advantage estimation over S packed sequences. Sequence i has L rewards from cu_seqlens[i], and L + 1
// values from cu_seqlens[i] + i. Its last value counts only if it bootstraps: it was cut off, and did not end.
#define gae_signature                                                                                                  \
    "rewards: f32[N], values: f32[M], cu_seqlens: i32[C], bootstrap: bool[S], gamma: number, lambda: number"           \
    " -> advantages: f32[N], returns: f32[N]"
typedef struct {
    tensor rewards, values, cu_seqlens, bootstrap;
    double gamma, lambda;
    tensor advantages, returns;
} gae_args;

// A stochastic step of B flow-matching samples, whose means are linear in their latents and velocities.
typedef struct {
    float sigma, of_latents, of_velocity, deviation;
} flow_terms;

// next = mean + deviation · draw, or the draw itself if it is given. clean = latents - sigma · velocity. A log-prob is
// the average of -(next - mean)² / (2 deviation²), with `next` as it is stored, so it has the same bits either way.
#define flow_step_signature                                                                                            \
    "latents: f32[B, N], velocity: T[B, N], terms: f32[B, 4], draw: f32[B, N], is_given: boolean"                      \
    " -> next: f32[B, N], clean: f32[B, N], logprobs: f32[B]"
typedef struct {
    tensor latents, velocity, terms, draw;
    int64_t is_given;
    tensor next, clean, logprobs;
} flow_step_args;

// With `next` held constant.
#define flow_step_backward_signature                                                                                   \
    "latents: f32[B, N], velocity: T[B, N], terms: f32[B, 4], next: f32[B, N], dlogprobs: f32[B]"                      \
    " -> dlatents: f32[B, N], dvelocity: T[B, N]"
typedef struct {
    tensor latents, velocity, terms, next, dlogprobs, dlatents, dvelocity;
} flow_step_backward_args;

// ---- Optimizer

// Which random bits each element is rounded with: a hash of `key` plus its index in the whole weight. The tensor starts
// `skipped` elements into a piece of that weight, and the piece leaves out `gap` elements after each `run`, unless that
// is 0.
#define ROUNDING_KEYS " key: integer?, skipped: integer?, run: integer?, gap: integer?"
typedef struct {
    int64_t key, skipped, run, gap;
} rounding_keys;

// To one of the two nearest values, without bias. A bf16, NaN or infinity stays, and a finite value stays finite.
// `remainder` gets the 16 bits that join_master needs to undo this. They are no number: bf16 only gives them their
// size.
#define stochastic_round_signature "out: inout bf16[...], x: f32[...]," ROUNDING_KEYS ", remainder: inout bf16[...]?"
typedef struct {
    tensor out, x;
    rounding_keys keys;
    tensor remainder;
} stochastic_round_args;

// The f32 master weight that stochastic_round took apart. With a remainder of zeros, it is the weight.
#define join_master_signature "weight: bf16[...], remainder: bf16[...]," ROUNDING_KEYS " -> master: f32[...]"
typedef struct {
    tensor weight, remainder;
    rounding_keys keys;
    tensor master;
} join_master_args;

// A bf16 weight comes with its remainder, and the update applies to the master that they make. Steps count from 1.
#define adamw_signature                                                                                                \
    "weight: inout T[...], remainder: inout bf16[...]?, mean: inout f32[...], variance: inout f32[...],"               \
    " grad: f32[...], grad_scale: number, lr: number, beta1: number, beta2: number, eps: number,"                      \
    " weight_decay: number, step: integer," ROUNDING_KEYS
typedef struct {
    tensor weight, remainder, mean, variance, grad;
    double grad_scale, lr, beta1, beta2, eps, weight_decay;
    int64_t step;
    rounding_keys keys;
} adamw_args;

// Included before each .cu file, so that g++ can compile it: CUDA's built-in names, and those of hardware.cuh.
#pragma once

#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __launch_bounds__(...)
// Forced inlining would multiply the time to compile under the sanitizers.
#undef __forceinline__
#define __forceinline__ inline
// NVIDIA's header defines this as nothing, which would give each thread a copy of its own.
#undef __shared__
#define __shared__ only_dynamic_shared_memory_is_emulated

#pragma GCC visibility push(hidden)

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

// A place in the source. A return address would not do, since the compiler may duplicate a call.
struct Site {
    const char *file;
    long line;
};

constexpr Site here(const char *file = __builtin_FILE(), long line = __builtin_LINE()) {
    return {file, line};
}

struct Kernel {
    const void *address;
    size_t parameter_bytes;
    void (*call)(const void *address, const void *parameters);
    void (*clear_padding)(void *parameters);
};

enum class Shuffle { INDEX, XOR, DOWN };

void register_kernel(const Kernel &kernel);
uint64_t shuffle_bits(Shuffle kind, unsigned mask, uint64_t bits, int operand, int width, const Site *site);
void *shared_bytes();
void retire_copies(int pending);

// Unchecked, because it runs for every thread and touches only the emulator's copy of the parameters.
template <class Parameters>
__attribute__((no_sanitize("address", "undefined"))) void call(const void *address, const void *parameters) {
    reinterpret_cast<void (*)(Parameters)>(const_cast<void *>(address))(*static_cast<const Parameters *>(parameters));
}

template <class Parameters> void clear_padding(void *parameters) {
    __builtin_clear_padding(static_cast<Parameters *>(parameters));
}

template <class T>
__attribute__((no_sanitize("address", "undefined"))) T shuffle(Shuffle kind, unsigned mask, T value, int operand,
                                                               int width, Site site) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8);
    static_assert(!__is_class(T), "CUDA shuffles numbers only");
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = shuffle_bits(kind, mask, bits, operand, width, &site);
    memcpy(&value, &bits, sizeof value);
    return value;
}

// One thread runs at a time, so any update is atomic.
template <class T> T exchange(T *address, T value) {
    T old = *address;
    *address = value;
    return old;
}

} // namespace emulator

template <class Parameters> const void *kernel_address(void (*kernel)(Parameters)) {
    const void *address = reinterpret_cast<const void *>(kernel);
    emulator::register_kernel(
        {address, sizeof(Parameters), emulator::call<Parameters>, emulator::clear_padding<Parameters>});
    return address;
}

template <class T> T *shared_memory() {
    return static_cast<T *>(emulator::shared_bytes());
}

uint32_t shared_address(const void *pointer);
void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, emulator::Site site = emulator::here());
void mma_int8(int (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, emulator::Site site = emulator::here());
void load_matrices(uint32_t (&to)[4], const void *row, emulator::Site site = emulator::here());
void load_matrices_transposed(uint32_t (&to)[4], const void *row, emulator::Site site = emulator::here());
void copy_async(void *shared, const void *global, int bytes);
void commit_copies();
uint32_t pack_bf16(float low, float high);
float fast_exp2(float x);

template <int PENDING> void wait_for_copies() {
    emulator::retire_copies(PENDING);
}

void __syncthreads(emulator::Site site = emulator::here());
int __syncthreads_or(int predicate, emulator::Site site = emulator::here());
void __syncwarp(unsigned mask = ~0u, emulator::Site site = emulator::here());
unsigned __ballot_sync(unsigned mask, int predicate, emulator::Site site = emulator::here());
int __any_sync(unsigned mask, int predicate, emulator::Site site = emulator::here());

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32, emulator::Site site = emulator::here()) {
    return emulator::shuffle(emulator::Shuffle::INDEX, mask, value, lane, width, site);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = 32, emulator::Site site = emulator::here()) {
    return emulator::shuffle(emulator::Shuffle::XOR, mask, value, lane_mask, width, site);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32, emulator::Site site = emulator::here()) {
    return emulator::shuffle(emulator::Shuffle::DOWN, mask, value, static_cast<int>(delta), width, site);
}

inline int __ffs(int x) {
    return __builtin_ffs(x);
}

inline int __popc(unsigned x) {
    return __builtin_popcount(x);
}

// Each digit of the selector, from the lowest, picks one of the eight bytes.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    uint64_t bytes = uint64_t{high} << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; i++)
        picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
    return picked;
}

// Blocks run one after another, and there are no caches.
inline void __threadfence() {}

inline int4 __ldcg(const int4 *from) {
    return *from;
}

inline void __stwb(uint4 *to, uint4 value) {
    *to = value;
}

inline unsigned __float_as_uint(float x) {
    return __builtin_bit_cast(unsigned, x);
}

inline float __uint_as_float(unsigned x) {
    return __builtin_bit_cast(float, x);
}

// Overloads, as in CUDA, so that arguments convert as they do under nvcc.
#define EMULATOR_ORDERED(T)                                                                                            \
    inline T min(T a, T b) {                                                                                           \
        return a < b ? a : b;                                                                                          \
    }                                                                                                                  \
    inline T max(T a, T b) {                                                                                           \
        return a > b ? a : b;                                                                                          \
    }
EMULATOR_ORDERED(int)
EMULATOR_ORDERED(unsigned)
EMULATOR_ORDERED(long)
EMULATOR_ORDERED(long long)
EMULATOR_ORDERED(unsigned long long)

// There are none for floating-point numbers, whose sums would depend on the order of threads.
// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define EMULATOR_ATOMIC(name, T, result)                                                                               \
    inline T name(T *address, T value) {                                                                               \
        return emulator::exchange<T>(address, result);                                                                 \
    }
#define EMULATOR_ATOMICS(T)                                                                                            \
    EMULATOR_ATOMIC(atomicAdd, T, static_cast<unsigned long long>(*address) + value)                                   \
    EMULATOR_ATOMIC(atomicMin, T, min(*address, value))                                                                \
    EMULATOR_ATOMIC(atomicMax, T, max(*address, value))                                                                \
    inline T atomicCAS(T *address, T expected, T value) {                                                              \
        return emulator::exchange<T>(address, *address == expected ? value : *address);                                \
    }
// NOLINTEND(bugprone-macro-parentheses)
EMULATOR_ATOMICS(int)
EMULATOR_ATOMICS(unsigned)
EMULATOR_ATOMICS(unsigned long long)
EMULATOR_ATOMIC(atomicMin, long long, min(*address, value))
EMULATOR_ATOMIC(atomicMax, long long, max(*address, value))

#pragma GCC visibility pop

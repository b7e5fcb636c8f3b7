#include "kernels/table.h"

#define REFERENCE_BODY(name) reference_##name,
static const rille_kernel_body reference_bodies[] = {EACH_KERNEL(REFERENCE_BODY)};
extern const rille_kernel_body generic_bodies[];

static bool always(void) {
    return true;
}

#ifdef __x86_64__
extern const rille_kernel_body avx2_bodies[], avx512_bodies[], avx512bf16_bodies[];

static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx512bf16(void) {
    return has_avx512() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef __aarch64__
extern const rille_kernel_body neon_bodies[];
#endif

const kernel_isa kernel_isas[] = {
    {"reference", reference_bodies, always},
    {"generic", generic_bodies, always},
#ifdef __x86_64__
    {"avx2", avx2_bodies, has_avx2},
    {"avx512", avx512_bodies, has_avx512},
    {"avx512bf16", avx512bf16_bodies, has_avx512bf16},
#endif
#ifdef __aarch64__
    {"neon", neon_bodies, always},
#endif
    {NULL, NULL, NULL},
};

#include "kernels/cpu/cpu.h"

#define DECLARE_BODY(name) const char *JOIN(RILLE_ISA, name)(rille_context *, const void *);
EACH_KERNEL(DECLARE_BODY)

#define LIST_BODY(name) JOIN(RILLE_ISA, name),
const rille_kernel_body JOIN(RILLE_ISA, bodies)[] = {EACH_KERNEL(LIST_BODY)};

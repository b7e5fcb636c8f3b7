// The reference kernels: obvious scalar loops that sum in double. They are the oracle for the ISAs and the GPU.
#pragma once

#include "kernels/element.h"
#include "kernels/table.h"

#define REFERENCE(name) KERNEL_BODY(reference, name)

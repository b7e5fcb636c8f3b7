// The reference kernel set: obvious scalar loops that sum in double. It is the oracle for the other sets.
#pragma once

#include "kernels/element.h"
#include "kernels/table.h"

#define REFERENCE(name) KERNEL_BODY(reference, name)

// A DLPack tensor as a lent buffer.
#include <dlpack/dlpack.h>

#include "host/runtime/host.h"
#include "rille.h"

// DLPack 0.8 calls this kDLBool.
enum { BOOL_CODE = 6 };

static const char *dtype_of(DLDataType type) {
    static const struct {
        int code, bits;
        const char *name;
    } known[] = {{kDLFloat, 32, "f32"}, {kDLBfloat, 16, "bf16"}, {kDLInt, 32, "i32"},
                 {kDLInt, 64, "i64"},   {kDLUInt, 8, "u8"},      {BOOL_CODE, 8, "bool"}};
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        if (type.code == known[i].code && type.bits == known[i].bits && type.lanes == 1)
            return known[i].name;
    }
    return NULL;
}

static void release(void *owner) {
    DLManagedTensor *managed = owner;
    if (managed->deleter)
        managed->deleter(managed);
}

int rille_host_lend_dlpack(rille_host *host, const char *name, DLManagedTensor *tensor) {
    if (!host || !tensor)
        return rille_host_lend(host, name, NULL, NULL, NULL);
    const DLTensor *lent = &tensor->dl_tensor;
    rille_buffer buffer = {.data = lent->data ? (char *)lent->data + lent->byte_offset : NULL,
                           .dtype = dtype_of(lent->dtype),
                           .rank = lent->ndim,
                           .shape = lent->shape,
                           .strides = lent->strides};
    if (lent->device.device_type != kDLCPU && lent->device.device_type != kDLCUDAHost)
        host_fail(host, "lend: the tensor is on DLPack's device type %d, but only the CPU's memory can be lent",
                  (int)lent->device.device_type);
    else if (!buffer.dtype)
        host_fail(host, "lend: DLPack's type %d with %d bits and %d lanes is none of f32, bf16, i32, i64, u8 and bool",
                  lent->dtype.code, lent->dtype.bits, lent->dtype.lanes);
    else
        return rille_host_lend(host, name, &buffer, release, tensor);
    return RILLE_FAILED;
}

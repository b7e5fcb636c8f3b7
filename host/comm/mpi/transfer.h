// One request as a series of MPI's non-blocking calls, each on a piece of its buffers. A piece stays in the cache while
// it is summed, and each one that ends shows that data is flowing, which MPI has no other way to tell.
#pragma once

#include <mpi.h>
#include <stdbool.h>

#include "ffi/mpi.h"

typedef struct {
    MPI_Comm ranks;
    int rank, size;
    char *scratch; // for the group's reduction under way
} mpi_group;

// Zero but for the first two at the start.
typedef struct {
    rille_mpi_request *request;
    mpi_group *group;
    int done, piece; // elements before the piece under way, and in it
    bool is_under_way, is_over;
    bool awaits_terms; // the piece under way brings what this rank is to reduce
    MPI_Request handle;
} mpi_transfer;

// Goes as far as it can without waiting, but ends at most one piece. Sets `has_moved` if a piece began or ended.
int transfer_advance(mpi_transfer *transfer, bool *has_moved);

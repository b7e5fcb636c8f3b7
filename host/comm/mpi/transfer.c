#include "host/comm/mpi/transfer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    PIECE_BYTES = 4 << 20,
    REDUCED_PIECE_BYTES = 2 << 20,
    LEAST_SHARE_BYTES = 64 << 10,    // of a piece, for each rank: shorter messages cost more latency than they hide
    SHORT_REDUCTION_BYTES = 64 << 10 // up to here MPI's own tree is faster, as it sends fewer messages
};

static MPI_Datatype datatype_of(const rille_mpi_request *r) {
    return r->dtype == RILLE_F32    ? MPI_FLOAT
           : r->dtype == RILLE_BF16 ? MPI_UINT16_T
           : r->dtype == RILLE_I32  ? MPI_INT32_T
           : r->dtype == RILLE_I64  ? MPI_INT64_T
                                    : MPI_UINT8_T;
}

static MPI_Op operation_of(const rille_mpi_request *r) {
    return r->reduction == RILLE_MPI_SUM ? MPI_SUM : r->reduction == RILLE_MPI_MAX ? MPI_MAX : MPI_MIN;
}

static ptrdiff_t bytes_of(const rille_mpi_request *r, ptrdiff_t elements) {
    int bytes = 1;
    MPI_Type_size(datatype_of(r), &bytes);
    return elements * bytes;
}

static int smaller(int a, ptrdiff_t b) {
    return a < b ? a : (int)b;
}

static ptrdiff_t share_bytes(const mpi_group *group, int piece_bytes) {
    int share = piece_bytes / group->size;
    return share > LEAST_SHARE_BYTES ? share : LEAST_SHARE_BYTES;
}

// The next piece of every rank's part goes to that rank, or comes from it. Parts lie `count` elements apart.
static int begin_exchange(mpi_transfer *t, const char *from, char *to) {
    const rille_mpi_request *r = t->request;
    MPI_Comm ranks = t->group->ranks;
    MPI_Datatype type = datatype_of(r), piece = MPI_DATATYPE_NULL, spaced = MPI_DATATYPE_NULL;
    int status = MPI_Type_contiguous(t->piece, type, &piece);
    if (status != MPI_SUCCESS)
        return status;
    status = MPI_Type_create_resized(piece, 0, bytes_of(r, r->count), &spaced);
    MPI_Type_free(&piece);
    if (status != MPI_SUCCESS)
        return status;
    status = MPI_Type_commit(&spaced);
    if (status == MPI_SUCCESS && r->kind == RILLE_MPI_ALL_GATHER)
        status = MPI_Iallgather(from, t->piece, type, to, 1, spaced, ranks, &t->handle);
    else if (status == MPI_SUCCESS && r->kind == RILLE_MPI_ALL_TO_ALL)
        status = MPI_Ialltoall(from, 1, spaced, to, 1, spaced, ranks, &t->handle);
    else if (status == MPI_SUCCESS)
        status = MPI_Ialltoall(from, 1, spaced, t->group->scratch, t->piece, type, ranks, &t->handle);
    MPI_Type_free(&spaced);
    return status;
}

// Open MPI's own non-blocking reductions pass whole buffers up a tree, through copies that they allocate. Here each
// rank gets all terms of its share of a piece, and reduces them in order of rank.
static int begin_reduction(mpi_transfer *t, const char *from, char *to) {
    const rille_mpi_request *r = t->request;
    mpi_group *group = t->group;
    MPI_Datatype type = datatype_of(r);
    int left = r->count - t->done;
    if (r->kind == RILLE_MPI_ALL_REDUCE && (bytes_of(r, left) <= SHORT_REDUCTION_BYTES || left < group->size)) {
        t->piece = left;
        return MPI_Iallreduce(MPI_IN_PLACE, to, left, type, operation_of(r), group->ranks, &t->handle); // NOLINT: MPI's
    }
    ptrdiff_t most_bytes = share_bytes(group, REDUCED_PIECE_BYTES);
    if (!group->scratch && !(group->scratch = malloc((size_t)(most_bytes * group->size))))
        return MPI_ERR_NO_MEM;
    t->awaits_terms = true;
    if (r->kind == RILLE_MPI_REDUCE_SCATTER) {
        t->piece = smaller(left, most_bytes / bytes_of(r, 1));
        return begin_exchange(t, from, to);
    }
    int share = smaller(left / group->size, most_bytes / bytes_of(r, 1));
    t->piece = share * group->size;
    return MPI_Ialltoall(to, share, type, group->scratch, share, type, group->ranks, &t->handle);
}

// Reduces the terms that have come. An all-reduce then begins to hand the shares round.
static int reduce_terms(mpi_transfer *t) {
    const rille_mpi_request *r = t->request;
    const mpi_group *group = t->group;
    bool is_for_all = r->kind == RILLE_MPI_ALL_REDUCE;
    int share = is_for_all ? t->piece / group->size : t->piece, status = MPI_SUCCESS;
    if (share == 0)
        return status;
    ptrdiff_t bytes = bytes_of(r, share);
    char *piece = (char *)r->to + bytes_of(r, t->done), *result = piece + (is_for_all ? group->rank * bytes : 0);
    memcpy(result, group->scratch, (size_t)bytes);
    for (int rank = 1; rank < group->size && status == MPI_SUCCESS; rank++)
        status = MPI_Reduce_local(group->scratch + rank * bytes, result, share, datatype_of(r), operation_of(r));
    if (status != MPI_SUCCESS || !is_for_all)
        return status;
    t->is_under_way = true;
    // NOLINTNEXTLINE: MPI's own cast
    return MPI_Iallgather(MPI_IN_PLACE, 0, datatype_of(r), piece, share, datatype_of(r), group->ranks, &t->handle);
}

static int begin_piece(mpi_transfer *t) {
    const rille_mpi_request *r = t->request;
    MPI_Comm ranks = t->group->ranks;
    const char *from = r->from ? (const char *)r->from + bytes_of(r, t->done) : NULL;
    char *to = r->to ? (char *)r->to + bytes_of(r, t->done) : NULL;
    t->piece = smaller(r->count - t->done, PIECE_BYTES / bytes_of(r, 1));
    switch (r->kind) {
    case RILLE_MPI_ALL_REDUCE:
    case RILLE_MPI_REDUCE_SCATTER:
        return begin_reduction(t, from, to);
    case RILLE_MPI_ALL_GATHER:
    case RILLE_MPI_ALL_TO_ALL:
        t->piece = smaller(t->piece, share_bytes(t->group, PIECE_BYTES) / bytes_of(r, 1));
        return begin_exchange(t, from, to);
    case RILLE_MPI_BROADCAST:
        return MPI_Ibcast(to, t->piece, datatype_of(r), r->peer, ranks, &t->handle);
    case RILLE_MPI_SEND:
        return MPI_Isend(from, t->piece, datatype_of(r), r->peer, 0, ranks, &t->handle);
    case RILLE_MPI_RECV:
        return MPI_Irecv(to, t->piece, datatype_of(r), r->peer, 0, ranks, &t->handle);
    default:
        return MPI_Ibarrier(ranks, &t->handle);
    }
}

static int end_piece(mpi_transfer *t, const MPI_Status *outcome) {
    rille_mpi_request *r = t->request;
    int received = t->piece;
    int status = r->kind == RILLE_MPI_RECV ? MPI_Get_count(outcome, datatype_of(r), &received) : MPI_SUCCESS;
    t->done += t->piece;
    // A message ends with a piece that is not full, even if that is empty, so a receiver notices any other length.
    bool is_message = r->kind == RILLE_MPI_SEND || r->kind == RILLE_MPI_RECV;
    t->is_over = is_message ? bytes_of(r, t->piece) < PIECE_BYTES : t->done == r->count;
    if (received != t->piece) {
        snprintf(r->failure, sizeof r->failure, "the message is shorter than the tensor");
        t->is_over = true;
    }
    return status;
}

int transfer_advance(mpi_transfer *t, bool *has_moved) {
    int status = MPI_SUCCESS, has_ended = 0;
    MPI_Status outcome;
    if (!t->is_under_way) {
        *has_moved = t->is_under_way = true;
        status = begin_piece(t);
    }
    if (status == MPI_SUCCESS)
        status = MPI_Test(&t->handle, &has_ended, &outcome);
    if (status != MPI_SUCCESS || !has_ended)
        return status;
    *has_moved = true;
    t->is_under_way = false;
    if (t->awaits_terms) {
        t->awaits_terms = false;
        status = reduce_terms(t);
    }
    return status == MPI_SUCCESS && !t->is_under_way ? end_piece(t, &outcome) : status;
}

#include "host/comm/mpi/roll_call.h"

#include "host/comm/clock.h"

enum { QUESTION = 1, ANSWER };

// Nobody waits for it to arrive, since the rank may be stopped.
static int post(const mpi_group *staff, int rank, int tag, const void *data, int bytes) {
    MPI_Request handle = MPI_REQUEST_NULL;
    int status = MPI_Isend(data, bytes, MPI_BYTE, rank, tag, staff->ranks, &handle);
    return status == MPI_SUCCESS ? MPI_Request_free(&handle) : status;
}

// The sender of a message that has come, or -1.
static int take(const mpi_group *staff, int tag, void *data, int bytes) {
    int has_come = 0;
    MPI_Status found;
    if (MPI_Iprobe(MPI_ANY_SOURCE, tag, staff->ranks, &has_come, &found) != MPI_SUCCESS || !has_come)
        return -1;
    int status = MPI_Recv(data, bytes, MPI_BYTE, found.MPI_SOURCE, tag, staff->ranks, MPI_STATUS_IGNORE);
    return status == MPI_SUCCESS ? found.MPI_SOURCE : -1;
}

int roll_take_question(const mpi_group *staff) {
    return take(staff, QUESTION, NULL, 0);
}

void roll_answer(mpi_roll *roll, const mpi_group *staff, int asker, const rille_mpi_state *state) {
    roll->answers[asker] = *state;
    post(staff, asker, ANSWER, &roll->answers[asker], sizeof *state);
}

int roll_advance(mpi_roll *roll, mpi_transfer *t, bool *has_moved) {
    rille_mpi_state *states = t->request->to, answer;
    if (!t->is_under_way) {
        *has_moved = t->is_under_way = true;
        roll->deadline = clock_now(CLOCK_MONOTONIC) + t->request->count * MILLISECOND;
        while (take(t->group, ANSWER, &answer, sizeof answer) >= 0)
            continue; // too late for an earlier roll call
        for (int rank = 0; rank < t->group->size; rank++)
            post(t->group, rank, QUESTION, NULL, 0); // a rank that cannot be reached is one that does not answer
    }
    for (int rank = 0; (rank = take(t->group, ANSWER, &answer, sizeof answer)) >= 0;) {
        t->done += !states[rank].has_answered;
        states[rank] = answer;
        states[rank].has_answered = 1;
    }
    t->is_over = t->done == t->group->size || clock_now(CLOCK_MONOTONIC) > roll->deadline;
    return MPI_SUCCESS;
}

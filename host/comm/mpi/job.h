// This process's part in the job: its groups, and the requests under way. One thread makes all these calls.
#pragma once

#include "host/comm/mpi/roll_call.h"

typedef struct {
    mpi_group **groups;
    int group_count;
    struct mpi_lane *lanes;
    mpi_roll roll;
} mpi_job;

// Waits until every rank calls it. NULL, or why it failed.
const char *job_join(mpi_job *job);
// The request is done at once if memory runs out, and is then put on the list `done`.
void job_add(mpi_job *job, rille_mpi_request *request, rille_mpi_request **done);
// Advances the requests, and puts those that end on the list `done`. Whether any of them moved.
bool job_advance(mpi_job *job, rille_mpi_request **done);
// As rille_mpi_close.
void job_leave(mpi_job *job, int abort_status);
// Has this process end the job when it exits, after its own clearing up. For when no other thread calls MPI any more,
// or one is `stuck` in it for good.
void job_abort_at_exit(int status, bool stuck);

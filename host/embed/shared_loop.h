// A host's place on the application's libuv loop. The host keeps its own loop, and the application's watches that one's
// descriptor and timers. So neither can stop, close or wait for the other's handles.
#pragma once

typedef struct shared_loop shared_loop;

// Has the host polled in the loop's next turn. Both take NULL.
void shared_loop_wake(shared_loop *shared);
// The loop frees it in its next turn.
void shared_loop_close(shared_loop *shared);

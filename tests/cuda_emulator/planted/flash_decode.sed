# Several faults in one build, of which RILLE_PLANTED picks one.
s/^#include "kernels\/cuda\/flash_softmax.cuh"$/&\n#define PLANTED(name) (strcmp(getenv("RILLE_PLANTED"), name) == 0)/
# Warps read a stage that others may not have filled, and scores that others may not have written.
s/__syncthreads(); \/\/ the oldest stage is whole/if (!PLANTED("barrier")) &/
# The wait leaves one group too many under way.
s/wait_for_copies<STAGES - 2>();/if (PLANTED("wait")) wait_for_copies<STAGES - 1>(); else &/
# A step at the start of a window is not masked.
s/first_key < keys - p\.window/(!PLANTED("window") \&\& &)/
# Steps start where the window does. That is as accurate, but rounds differently from training.
s/\(const int start = own\.first_key(p, \)STEP\(), keys = own\.visible_keys(p, DECODE_ROWS\)/\1PLANTED("steps") ? 1 : STEP\2/

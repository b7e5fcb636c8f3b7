# A dropped barrier, in the tall tile only: warps read a tile of values that others may not have filled.
s/__syncthreads(); \/\/ and the other way round/if (ROWS == 64) __syncthreads();/

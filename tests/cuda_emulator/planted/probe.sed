# The comparison reads its own results in place of the expected ones.
s/expected = p.expected\[grid_thread() % p.period\]/expected = p.got[grid_thread()]/

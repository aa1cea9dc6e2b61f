"""Records, states, errors and policies: plain data, no I/O."""

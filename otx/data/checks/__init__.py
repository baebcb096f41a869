"""The checks that every format shares, and the faults that they find."""

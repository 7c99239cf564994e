"""Kernel benchmarks and the paper's Figure 4, beside the peers and a floor from the same run."""

"""`based compare`: one layer beside the baselines, on every task, as one page."""

"""lm-evaluation-harness, which needs the `eval` extra."""

"""A fuzzer for whole graphs. docs/robustness.md describes it."""

"""Models, batches and plain single-process references for the lessons and tests. They share no code with kernels."""

"""The lessons' exercises. A grader runs on every rank, calls the learner's function, and gives what to compare."""

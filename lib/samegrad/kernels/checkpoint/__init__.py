"""Checkpoints that resume exactly, also on another number of ranks. docs/optimizer.md describes the format."""

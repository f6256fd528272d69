"""Runs an unmodified torchrun script on one rank and on several, and explains how the gradients differ."""

"""Durable files: checkpoints, results and arrays."""

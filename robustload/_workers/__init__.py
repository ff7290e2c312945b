"""Supervised worker processes, and the shared memory that their batches travel in."""

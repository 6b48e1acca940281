"""Derives the sizes of a round from its threat model."""

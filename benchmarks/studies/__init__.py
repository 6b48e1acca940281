"""Accuracy, privacy and fault studies."""

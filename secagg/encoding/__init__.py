"""Converts inputs to ring elements, and their sum back."""

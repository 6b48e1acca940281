"""Accountants: from noise to ε, and from a target ε to noise."""

"""Cryptographic primitives, secret sharing and masks."""

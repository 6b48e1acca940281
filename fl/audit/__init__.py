"""Audit logs: recording and verification."""

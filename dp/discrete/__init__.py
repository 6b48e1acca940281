"""Clipping and Gaussian noise on the integer grid."""

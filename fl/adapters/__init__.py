"""Adapters for Flower, PyTorch DDP, Opacus and Ray. Each needs its own extra, and is imported as a submodule."""

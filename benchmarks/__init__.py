"""Benchmarks. This file prevents the `benchmarks` package that Opacus installs from shadowing this directory."""

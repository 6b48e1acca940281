"""The specification, and the checks that the implementation conforms to it. Run them with `python -m specs`."""

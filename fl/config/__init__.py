"""Settings files, and what they imply for a run."""

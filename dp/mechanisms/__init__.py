"""The noisy encodings, at the client and the record level."""

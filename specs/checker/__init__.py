"""The model checker, the proofs and the mutants."""

"""A client's privacy budget: costs, the ledger, its store and the fixed reply time."""

"""Games on the clients' rows: a model, an adversary, and the operator that moves them both."""

"""The samplers that `clients.sampling` names. A new one is one file here."""

"""Clients on the actors of a Ray cluster. Import `session` first: it alone loads without the `ray` extra."""

"""A run across sites that keep their rows: what its two ends say to one another, whatever carries the bytes."""

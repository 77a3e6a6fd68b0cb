"""What `[algorithm] name` can be. Each named class in this package is found by itself."""

"""Where clients run. Engines move orders and deliveries, and know nothing of algorithms."""

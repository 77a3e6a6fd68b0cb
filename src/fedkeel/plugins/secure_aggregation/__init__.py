"""Secure aggregation, as a round sees it. The protocol between real sites is in `transports/sites/secure`."""

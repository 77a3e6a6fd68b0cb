"""Secure aggregation between real sites. docs/secure-aggregation.md gives the protocol and its reasons."""

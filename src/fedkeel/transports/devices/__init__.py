"""Clients that run the device runtime: its byte format, and the engine that simulates them through it."""

"""Simulated time: how long each visit takes, and the rounds that follow from that."""

"""A module for each published result. Its `PARTS` are functions from a `Bench` to `Claim`s."""

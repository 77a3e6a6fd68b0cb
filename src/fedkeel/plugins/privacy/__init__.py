"""Client-level differential privacy, as parts that plug into the round."""

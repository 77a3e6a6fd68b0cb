"""What is learnt from runs: comparisons, searches and diagnoses."""

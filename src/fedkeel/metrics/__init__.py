"""Scores, as sums that add up over chunks of rows and over sites."""

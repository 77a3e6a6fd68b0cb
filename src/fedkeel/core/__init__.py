"""The vocabulary that algorithms, problems and engines share."""

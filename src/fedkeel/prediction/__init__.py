"""Using a trained model: predictions, and the files that they are written to."""

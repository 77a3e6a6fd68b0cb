"""`fedkeel init`: looking at the user's files, and writing an experiment for them."""

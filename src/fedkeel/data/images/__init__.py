"""Image folders: finding the files, decoding them once, and serving them as rows."""

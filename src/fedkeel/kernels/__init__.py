"""Local training for blocks of clients: the only part of fedkeel that is tuned for speed."""

"""The run folder: its files, its one writer and its one reader."""

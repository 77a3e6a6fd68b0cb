"""What a module is trained to do: its batches, its loss and the meaning of its outputs."""

"""The things that can be trained: a module on rows of data, or affine operators."""

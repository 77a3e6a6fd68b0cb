"""The transforms of `[updates]`: clipping and compression. Plugins bring their own."""

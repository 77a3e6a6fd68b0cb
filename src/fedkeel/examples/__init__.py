"""Bundled experiments, which `fedkeel run NAME` finds, and studies that vary them."""

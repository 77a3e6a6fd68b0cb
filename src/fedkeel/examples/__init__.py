"""Bundled experiments, which `fedkeel run NAME` finds, and two studies that vary them."""

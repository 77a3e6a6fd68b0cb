"""Where downloads and compiled code are kept between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("FEDKEEL_CACHE") or platformdirs.user_cache_dir("fedkeel"))

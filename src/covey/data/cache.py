"""Where downloaded and unpacked files are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("COVEY_CACHE"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("covey", appauthor=False)

"""The cases for the Ray engine, all on one Ray that this process starts."""

import os
import secrets
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from golden.matrix import compare, run
from isolated import only_inside

NO_CALLS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def session():
    only_inside()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Only this file stops Ray's probes for cloud metadata.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        with mock.patch.dict(os.environ, NO_CALLS | private):
            import ray

            room = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 200_000_000}
            ray.init("local", include_dashboard=False, _temp_dir=home, **room)
            try:
                yield
            finally:
                ray.shutdown()


ONE_ACTOR = """
    fedadam+table+early central+secret+some local_privacy+float16 median+alie+normed personal+normed+local_buffers
    lightyear+ring+lost worst+extragradient affine+admm own_algorithm+own_data images+cnn nan+diverging centralized
    resume+ditto+on_disk
""".split()  # noqa: SIM905
TWO_ACTORS = ["many+fedavg", "scaffold+topk+some+lost"]
CASES = {
    name: partial(run, name, {"engine.name": "ray", "engine.workers": workers})
    for workers, names in ((1, ONE_ACTOR), (2, TWO_ACTORS))
    for name in names
} | {"compare": partial(compare, "some+ray", ["fedavg", "scaffold"])}

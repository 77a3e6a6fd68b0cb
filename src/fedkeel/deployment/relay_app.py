"""The one Flower app that sites answer. It holds no code, but names the ServerApp of the installed fedkeel."""

import hashlib
import io
import zipfile

_PROJECT = b"""\
[project]
name = "fedkeel-relay"
version = "1.0.0"
description = "Carries fedkeel's requests to the sites and their answers back"
dependencies = []

[tool.flwr.app]
publisher = "fedkeel"

[tool.flwr.app.components]
serverapp = "fedkeel.deployment.server_app:app"
# Flower demands a name here, but sites run no ClientApp.
clientapp = "fedkeel.deployment:none"

[tool.flwr.app.config]
socket = ""
"""


def _bundle() -> bytes:
    """As `flwr build` would write it, but uncompressed, so that its hash is the same with any zlib."""
    manifest = f"pyproject.toml,{hashlib.sha256(_PROJECT).hexdigest()},{8 * len(_PROJECT)}"
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("pyproject.toml"), _PROJECT)
        archive.writestr(zipfile.ZipInfo(".info/CONTENT"), manifest)
    return content.getvalue()


BUNDLE = _bundle()
HASH = hashlib.sha256(BUNDLE).hexdigest()

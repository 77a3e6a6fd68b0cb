"""Real deployments, in a namespace that has only loopback, and the commands that prepare one."""

import importlib.util
import shutil
import ssl
import stat
import tomllib
from pathlib import Path

import pytest
import tomli_w
from isolated import assert_only_loopback, run_cases
from typer.testing import CliRunner

import fedkeel
from fedkeel.cli import app
from fedkeel.deployment.folders import SiteFolder
from fedkeel.deployment.programs import nginx_command
from support import experiment_in

CASES = Path(__file__).with_name("cases_deployment.py")

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("flwr"), reason="needs the extra flower")
needs_nginx = pytest.mark.skipif(
    not (shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")), reason="needs nginx"
)


@pytest.mark.slow
@needs_nginx
def test_a_rehearsal(tmp_path):
    run_cases(CASES, "-k", "rehearsal", timeout=900, trace=tmp_path / "trace")
    assert_only_loopback(tmp_path / "trace")


@pytest.mark.cluster
@needs_nginx
def test_the_heart_hospitals(shared, tmp_path):
    run_cases(CASES, "-k", "hospitals", "-x", timeout=3000, trace=tmp_path / "trace")
    assert_only_loopback(tmp_path / "trace")


def deploy(*arguments):
    return CliRunner().invoke(app, ["deploy", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def experiment(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(6, 3)\n")
    (tmp_path / "study.toml").write_text(tomli_w.dumps(experiment_in(tmp_path, model={"name": "net.py:build"})))
    return tmp_path / "study.toml"


def test_a_sites_folder_holds_no_secret_and_no_path_of_the_coordinators(experiment, tmp_path):
    deploy("write", experiment, "--host", "hub.example.org", "--out", out := tmp_path / "out")
    site = out / "sites" / "elm"
    files = {path.relative_to(site).as_posix(): path.read_text() for path in site.rglob("*") if path.is_file()}
    signing = {"coordinator-key.txt", "code.sha256"}
    assert "Secure aggregation is **off**" in files.pop("DATA-PROTECTION.md")
    assert files.keys() == {"README.txt", "ca.crt", "experiment.toml", "site.toml", "code/net.py", *signing}
    assert not any("PRIVATE KEY" in text or str(tmp_path) in text for text in files.values())
    assert tomllib.loads(files["site.toml"]) == {"name": "elm", "coordinator": "hub.example.org:8443"}
    assert tomllib.loads(files["experiment.toml"])["engine"] == {
        "name": "flower",
        "sites": ["ash", "elm", "fir", "oak"],
    }

    deploy("key", site)
    public = (site / "elm.pub").read_text()
    deploy("key", site)
    assert public.startswith("ecdsa-sha2-nistp384 ") and (site / "elm.pub").read_text() == public
    for secret in (site / "site.key", out / "coordinator" / "server.key"):
        assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    assert stat.S_IMODE((out / "coordinator").stat().st_mode) == 0o700


def test_a_sites_limits_are_in_its_own_file(experiment, tmp_path):
    deploy("write", experiment, "--host", "localhost", "--out", tmp_path / "out")
    site = SiteFolder(tmp_path / "out" / "sites" / "elm")
    written = (path := site.path / "site.toml").read_text()
    assert (site.limits.min_rows, site.limits.total_epsilon) == (10, None)
    path.write_text(written.replace("# min_rows = 10", "min_rows = 3").replace("# total_epsilon", "total_epsilon"))
    assert (site.limits.min_rows, site.limits.total_epsilon) == (3, 8.0)
    for line in ("min_rows = 0", "min_rows = 2.5", "min_rows = true", "total_epsilon = -1", "minrows = 5"):
        path.write_text(written + line)
        with pytest.raises(fedkeel.Error, match=r"site\.toml.* (min_rows|total_epsilon)"):
            _ = site.limits


@pytest.mark.parametrize("host", ["hub.example.org", "192.0.2.7", "2001:db8::7"])
def test_a_site_accepts_the_certificate_for_its_coordinators_name_alone(host, experiment, tmp_path):
    deploy("write", experiment, "--host", host, "--sites", "a", "--out", out := tmp_path / "out")
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(out / "coordinator" / "server.crt", out / "coordinator" / "server.key")
    client = ssl.create_default_context(cafile=out / "sites" / "a" / "ca.crt")
    client.verify_flags |= ssl.VERIFY_X509_STRICT

    def shake_hands(name):
        """In memory, with no connection."""
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = client.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, server_side=True)
        for end in ends:
            with pytest.raises(ssl.SSLWantReadError):
                end.do_handshake()
        ends[0].do_handshake()

    shake_hands(host)
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands("other.example.org")


@pytest.mark.parametrize(
    ("sites", "complaint"),
    [
        ("A,b,a", "'A', 'a'.* macOS and Windows"),
        ("I,\N{LATIN SMALL LETTER DOTLESS I}", "share a folder"),
        ("\N{HANGUL SYLLABLE GA},\N{HANGUL CHOSEONG KIYEOK}\N{HANGUL JUNGSEONG A}", "share a folder"),
        *((f"a,{name}", "Windows keeps") for name in ("con", "NUL", "Aux.north", "prn .2", "com1", "LPT9", "COM²")),
    ],
)
def test_names_that_are_no_folder_of_their_own_on_some_system_are_refused(sites, complaint, experiment, tmp_path):
    with pytest.raises(fedkeel.Error, match=complaint):
        deploy("write", experiment, "--host", "localhost", "--sites", sites, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_names_that_only_begin_like_reserved_ones_are_written(experiment, tmp_path):
    names = ["concord", "com10", "north.aux", "aux north"]
    deploy("write", experiment, "--host", "localhost", "--sites", ",".join(names), "--out", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out" / "sites").iterdir()) == sorted(names)


def test_a_site_gets_the_files_that_the_model_imports_and_no_others(experiment, tmp_path):
    needed = {
        "net.py": "import os, parts.head\nfrom width import WIDTH\ndef build():\n    import late\n",
        "width.py": "import importlib, net\nWIDTH = importlib.import_module('by_name').WIDTH\n",
        "parts/__init__.py": "",
        "parts/head.py": "from . import tail\nfrom .deep.layer import *\n",
        **dict.fromkeys(("late.py", "by_name.py", "parts/tail.py", "parts/deep/layer.py"), ""),
    }
    for name, text in (needed | {"passwords.py": "", "parts/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    deploy("write", experiment, "--host", "localhost", "--out", tmp_path / "out")
    code = tmp_path / "out" / "sites" / "elm" / "code"
    assert {path.relative_to(code).as_posix(): path.read_text() for path in code.rglob("*.py")} == needed
    (tmp_path / "late.py").write_text("def (")
    with pytest.raises(fedkeel.Error, match=r"late\.py is not valid Python"):
        deploy("write", experiment, "--host", "localhost", "--out", tmp_path / "other")


@pytest.mark.parametrize(
    ("usage", "flags"),
    [
        ("Usage: nginx [-?hvVtTq] [-s signal] [-c filename] [-p prefix] [-g directives]", []),
        ("Usage: nginx [-?hvVtTq] [-s signal] [-p prefix]\n [-e filename] [-c filename]", ["-e", "stderr"]),
    ],
    ids=["1.18", "1.22"],
)
def test_nginx_is_given_only_flags_that_it_has(usage, flags, tmp_path):
    (nginx := tmp_path / "nginx").write_text(f"#!/bin/sh\necho '{usage}' >&2\n")
    nginx.chmod(0o700)
    assert nginx_command(nginx, "home", "nginx.conf") == [nginx, *flags, "-p", "home", "-c", "nginx.conf"]


def test_mistakes_are_named(experiment, tmp_path):
    deploy("write", experiment, "--host", "localhost", "--out", out := tmp_path / "out")
    deploy("key", out / "sites" / "elm")
    new = "--out", tmp_path / "new"
    for arguments, complaint in {
        ("write", experiment, "--host", "localhost", "--out", out): "is not empty",
        **{
            ("write", experiment, "--host", host, *new): "a host's name or IP address"
            for host in ("hub; return 200", "::1%x;}", "0.0.0.0", "10.0.0.256")
        },
        ("write", "digits", "--host", "localhost", *new): "partition cannot be used across sites",
        ("rehearse", out / "coordinator" / "experiment.toml", *new): "as it is simulated",
        ("key", out): "not a site's folder",
        ("site", out / "sites" / "ash"): "has no key yet",
        ("site", out / "sites" / "elm"): "with --data",
        ("site", out / "sites" / "elm", "--data", "none.npz"): "none.npz",
        ("site", out / "sites" / "elm", "--test-data", "none.npz"): "would be ignored",
    }.items():
        with pytest.raises(fedkeel.Error, match=complaint):
            deploy(*arguments)
    assert not (tmp_path / "new").exists()

"""What those who keep a deployment running need, as far as it takes no running party."""

import datetime
import hashlib
import logging
import random
import re
import shutil
import ssl
import subprocess
import sys
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding
from deployment.consortium import certificate, issue, pem, private
from transports.sites.in_process import Sites, small
from typer.testing import CliRunner

import fedkeel
from fedkeel.cli import app
from fedkeel.deployment import logs, pauses
from fedkeel.deployment.folders import SiteFolder
from fedkeel.deployment.programs import require_flower
from fedkeel.deployment.reach import why_silent
from support import experiment_in

HOST = "hub.example.org"


@pytest.fixture(autouse=True)
def flower():
    try:
        require_flower()
    except fedkeel.Error:
        pytest.skip("needs the extra flower")


def deploy(*arguments):
    return CliRunner().invoke(app, ["deploy", *map(str, arguments)], catch_exceptions=False).stdout


def write(folder, *flags, out="out", **changes):
    (study := folder / "study.toml").write_text(tomli_w.dumps(experiment_in(folder, **changes)))
    deploy("write", study, "--host", HOST, "--sites", "ash,elm,fir", "--out", folder / out, *flags)
    return folder / out / "coordinator", {name: folder / out / "sites" / name for name in ("ash", "elm", "fir")}


def own(folder, **changes):
    files = issue(folder, HOST, **changes)
    return [word for pair in zip(("--authority", "--certificate", "--key"), files, strict=True) for word in pair]


def test_own_certificates_are_taken_as_they_are_delivered_and_no_key_reaches_a_site(tmp_path):
    root, middle, hub = certificate("root", "root"), certificate("middle", "root"), certificate("hub", "middle", HOST)
    deliveries = [
        {"authority": private("root") + pem(root), "chain": pem(hub, middle)},
        {"authority": root.public_bytes(Encoding.DER), "chain": pem(root, middle, hub)},
        {"authority": b"\xef\xbb\xbf" + pem(root), "chain": pem(hub, middle).replace(b"\n", b"\r\n")},
        {"authority": pem(middle), "chain": hub.public_bytes(Encoding.DER), "key": private("hub", Encoding.DER)},
    ]
    for number, delivery in enumerate(deliveries):
        coordinator, sites = write(tmp_path, *own(tmp_path, **delivery), out=str(number))
        assert (sites["elm"] / "ca.crt").read_bytes() == pem(middle if "key" in delivery else root)
        assert (coordinator / "server.crt").read_bytes().startswith(pem(hub))
        assert (coordinator / "server.key").stat().st_mode & 0o077 == 0
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(coordinator / "server.crt", coordinator / "server.key")


def test_certificates_that_a_site_would_refuse_are_refused_at_once(tmp_path):
    def chain(host=HOST, **options):
        return {"chain": pem(certificate("hub", "middle", host, **options), certificate("middle", "root"))}

    for changes, complaint in [
        (chain("other.example.org"), "chain.pem is for other.example.org, not for hub.example.org"),
        (chain(days=(-9, -2)), "chain.pem is valid from .* and it is now"),
        (chain(days=(2, 9)), "chain.pem is valid from .* and it is now"),
        (chain(purpose=x509.oid.ExtendedKeyUsageOID.CLIENT_AUTH), "would not accept .* purpose"),
        ({"chain": pem(certificate("hub", "middle", HOST))}, "certificates between"),
        ({"authority": pem(certificate("middle", "middle", days=(-9, -2)))}, "has expired"),
        ({"authority": pem(certificate("hub", "hub"))}, "trusts .*authority.pem would not accept"),
        ({"authority": b"hello"}, "authority.pem holds no certificate"),
        ({"key": private("root")}, "key.pem is not the key of any certificate"),
        ({"key": private("hub", encryption=BestAvailableEncryption(b"word"))}, "key.pem has a password"),
        ({"key": pem(certificate("root", "root"))}, "key.pem holds no private key"),
    ]:
        with pytest.raises(fedkeel.Error, match=complaint):
            write(tmp_path, *own(tmp_path, **changes))
        assert not (tmp_path / "out").exists()
    with pytest.raises(fedkeel.Error, match="all of --authority"):
        write(tmp_path, *own(tmp_path)[:4])


def fingerprints(folder):
    return dict(re.split(r"  +", line) for line in deploy("fingerprint", folder).splitlines())


def test_both_ends_print_the_same_fingerprints_until_a_key_is_swapped(tmp_path):
    coordinator, sites = write(tmp_path)
    assert fingerprints(sites["elm"])["Roster"].startswith("none")
    told = {name: deploy("key", site).splitlines()[-1].partition(": ")[2] for name, site in sites.items()}
    for name, site in sites.items():
        shutil.copy(site / f"{name}.pub", coordinator / "keys")
    shutil.copytree(coordinator / "keys", roster := sites["elm"] / "keys")
    # As mail and another system leave them.
    (roster / "ash.pub").write_bytes(b"\xef\xbb\xbf" + (roster / "ash.pub").read_bytes().replace(b"\n", b"\r\n\r\n"))
    (roster / "._ash.pub").write_bytes(b"\0")
    ours, theirs = fingerprints(sites["elm"]), fingerprints(coordinator)
    assert ours == theirs | {"This site, elm": told["elm"]} and len(set(theirs.values())) == len(theirs)
    assert re.fullmatch(r"(\w{4} ){9}\w{4}", ours["Signing key"])
    assert {name: theirs[f"Site {name}"] for name in sites} == told
    authority = ssl.PEM_cert_to_DER_cert((coordinator / "ca.crt").read_text())
    assert ours["Authority"].replace(" ", "") == hashlib.sha256(authority).hexdigest()

    shutil.copy(roster / "fir.pub", roster / "elm.pub")
    swapped = fingerprints(sites["elm"])
    assert {what for what in ours if swapped[what] != ours[what]} == {"Site elm", "Roster"}
    assert "NOT THIS SITE'S KEY" in swapped["Site elm"]
    (roster / "fir.pub").write_bytes((sites["fir"] / "site.key").read_bytes())
    with pytest.raises(fedkeel.Error, match=r"fir\.pub is not a public key"):
        fingerprints(sites["elm"])
    with pytest.raises(fedkeel.Error, match="neither a site's folder nor the coordinator's"):
        fingerprints(tmp_path)


def test_systemd_reads_a_units_paths_as_they_were_given(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    coordinator, sites = write(tmp_path, out='50%h of "St Elm\'s" $HOME \\n é')
    data = tmp_path / "rows %i; *.npz"
    units = {"site": deploy("unit", sites["elm"], "--data", data), "serve": deploy("unit", coordinator)}
    for command, folder, flags in (("site", sites["elm"], [f"--data={data}"]), ("serve", coordinator, [])):
        (unit := tmp_path / f"{command}.service").write_text(units[command])
        verify = ["systemd-analyze", "verify", unit]
        done = subprocess.run(verify, capture_output=True, text=True)
        assert done.returncode == 0 and unit.name not in done.stdout + done.stderr
        # At this level it prints what it understood. Variables are left for the start, which makes one $ of two.
        done = subprocess.run(verify, capture_output=True, text=True, env={"SYSTEMD_LOG_LEVEL": "debug"})
        line = re.search(r"Command Line: (.*fedkeel.*)", done.stdout)[1]
        words = subprocess.run(["sh", "-c", f"printf '%s\\n' {line}"], capture_output=True, text=True).stdout
        expected = [sys.executable, "-m", "fedkeel", "deploy", command, str(folder), *flags]
        assert words.replace("$$", "$").splitlines() == expected
        assert f"ReadWritePaths: {folder}" in done.stdout and "Restart: on-failure" in done.stdout
    for arguments, complaint in {
        (sites["elm"],): "with --data",
        (sites["elm"], "--data", "rows\nUser=root"): "control character",
        (coordinator, "--data", data): "are for a site",
    }.items():
        with pytest.raises(fedkeel.Error, match=complaint):
            deploy("unit", *arguments)


def test_logs_rotate_and_are_private(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_MOST_BYTES", 100)
    logger = logging.getLogger("fedkeel.site")
    with logs.logged_to(tmp_path / "logs" / "site.log", logger):
        for number in range(100):
            logger.warning("Line %s, é.", number)
    logger.warning("Afterwards.")
    assert sorted(path.suffix for path in (tmp_path / "logs").iterdir()) == [".1", ".2", ".3", ".4", ".5", ".log"]
    assert (tmp_path / "logs" / "site.log").read_text("utf-8").endswith("Line 99, é.\n")
    assert (tmp_path / "logs").stat().st_mode & 0o077 == 0


def test_polling_adds_little_to_a_wait_and_is_rare_when_idle(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pauses, "time", clock)
    for wait in (10 ** random.Random(seed).uniform(-2, 4) for seed in range(50)):
        began, polls, between = clock.now, 0, pauses.Pauses()
        while clock.now - began < wait:
            clock.now += between.next()
            polls += 1
        assert clock.now - began - wait <= min(0.03 + 0.15 * wait, 2) and polls <= 40 + wait / 2


@pytest.mark.parametrize(
    ("ahead", "words"),
    [(7, "is 7 s ahead of"), (3600, "is 3,600 s ahead of"), (-400, "is 400 s behind"), (0, "HTTP status 401")],
)
def test_a_wrong_clock_is_named_with_its_offset(ahead, words, tmp_path, monkeypatch):
    import httpx

    from fedkeel.deployment import connection

    (tmp_path / "site.toml").write_text(f'name = "elm"\ncoordinator = "{HOST}:8443"')
    monkeypatch.setattr(connection, "time", SimpleNamespace(time=lambda: 1_800_000_000.5 + ahead))
    response = httpx.Response(401, headers={"Date": formatdate(1_800_000_000, usegmt=True)})
    reason = connection.explained(httpx.HTTPStatusError("", request=None, response=response), SiteFolder(tmp_path), "")
    assert words in reason and "key" not in reason


def test_the_reason_for_a_sites_silence_follows_from_its_node():
    def node(status, connected=None, left=None):
        times = [
            datetime.datetime.fromtimestamp(at, datetime.UTC).isoformat() if at else "" for at in (connected, left)
        ]
        return SimpleNamespace(status=status, last_activated_at=times[0], last_deactivated_at=times[1])

    left = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(900))
    for state, has_key, words in [
        (None, False, "no key for it yet"),
        (None, True, "is not registered"),
        (node("registered"), True, "has not connected since"),
        (node("offline", 500, 900), True, f"offline since {left}"),
        (node("online", 500), True, "has had the request for 60 s"),
        (node("online", 1045, 900), True, "has had the request for 15 s"),
    ]:
        assert words in why_silent(state, has_key, sent_at=1000, now=1060)


def test_the_coordinator_repeats_whom_it_waits_for_and_why(tmp_path, caplog):
    sites = Sites(small(tmp_path), tmp_path)
    sites.meddle = lambda site, request, answer: [answer] if site == "ash" else []
    sites.why_silent = lambda site: "it is asleep" if site == "oak" else "it is busy"
    with pytest.raises(fedkeel.Error, match="1 of 4 sites"):
        sites.run(engine={"deadline": 700, "attempts": 1})
    assert [message for message in caplog.messages if message.startswith("Waited")] == [
        f"Waited {seconds} s for {whom} (survey): it is {why}."
        for seconds in (10, 30, 60, 120, 300, 600, 700)
        for whom, why in (("elm, fir", "busy"), ("oak", "asleep"))
    ]

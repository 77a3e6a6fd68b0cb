"""A systemd unit for a party's long-lived command."""

import os
import pwd
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from fedkeel.deployment.folders import FLAGS, PartyFolder, SiteFolder
from fedkeel.deployment.programs import DeploymentError

_SHARED_TEMPORARY = (Path("/tmp"), Path("/var/tmp"))

_HARDENING = """\
UMask=0077
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=read-only
ProtectKernelTunables=yes
ProtectKernelModules=yes
ProtectKernelLogs=yes
ProtectControlGroups=yes
ProtectHostname=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM"""


def _quoted(text: object) -> str:
    """As one word of a setting, in which systemd expands neither escapes nor specifiers."""
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", word := str(text)):
        raise DeploymentError(f"A unit cannot name {word!r}, which has a control character or is not UTF-8.")
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _owner(folder: Path) -> str:
    uid = folder.stat().st_uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def unit_for(party: PartyFolder, files: Mapping[str, Path]) -> str:
    """It runs this Python as the folder's owner. `files` are a site's own, by their keys in `[data]`."""
    is_site = isinstance(party, SiteFolder)
    words = ["-m", "fedkeel", "deploy", "site" if is_site else "serve", party.path]
    words += [f"{FLAGS[key]}={path}" for key, path in files.items()]
    # Variables are expanded in a command's arguments, and nowhere else.
    arguments = " ".join(_quoted(word).replace("$", "$$") for word in words)
    needed = [party.path, Path(sys.executable), *files.values()]
    in_temporary = any(Path(os.path.realpath(path)).is_relative_to(top) for path in needed for top in _SHARED_TEMPORARY)
    lines = [
        "[Unit]",
        f"Description=fedkeel {'site' if is_site else 'coordinator'}",
        "Wants=network-online.target",
        "After=network-online.target time-sync.target",
        "",
        "[Service]",
        f"User={_owner(party.path)}",
        f"ExecStart={_quoted(sys.executable)} {arguments}",
        "Restart=on-failure",
        "RestartSec=15",
        # The command stops its own programs in order.
        "KillMode=mixed",
        _HARDENING,
        f"ReadWritePaths={_quoted(party.path)}",
        # The service reaches `fedkeel run` by a socket in /tmp.
        "PrivateTmp=yes" if is_site and not in_temporary else "ReadWritePaths=/tmp",
    ]
    if is_site:
        lines.append("CapabilityBoundingSet=")
    else:
        # Under root, nginx gives its workers and their folders to another user.
        as_root = " CAP_CHOWN CAP_SETUID CAP_SETGID CAP_KILL" if party.path.stat().st_uid == 0 else ""
        lines.append("PrivateDevices=yes")
        lines.append("AmbientCapabilities=CAP_NET_BIND_SERVICE")
        lines.append(f"CapabilityBoundingSet=CAP_NET_BIND_SERVICE{as_root}")
    return "\n".join([*lines, "", "[Install]", "WantedBy=multi-user.target"])

"""The clients as devices: how long a visit takes each, and in which hours it can be reached."""

from typing import TYPE_CHECKING

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats, Ints, Keys
from fedkeel.core.options import IgnoredOption
from fedkeel.core.training import Work
from fedkeel.data.preprocessing import Remarks
from fedkeel.server.time.distributions import Distribution, number_or_distribution

if TYPE_CHECKING:
    from fedkeel.server.server import Server

_HOUR = 3600
_DAY = 24 * _HOUR
_BYTES_IN_A_MEGABIT = 1e6 / 8


class Hours:
    """Each client's daily window. Its ends are whole seconds, so that waiting for one arrives exactly there."""

    def __init__(self, start: Floats, end: Floats, shift: Floats) -> None:
        self._start = np.rint(np.nan_to_num(start + shift) * _HOUR) % _DAY
        length = np.rint((end - start) * _HOUR) % _DAY
        self._length = np.where(length > 0, length, np.inf)

    def _latest_opening(self, clients: Ints, now: float) -> Floats:
        start = self._start[clients]
        opening: Floats = start + np.floor((np.floor(now) - start) / _DAY) * _DAY
        return opening

    def closing(self, clients: Ints, now: float) -> Floats:
        return self._latest_opening(clients, now) + self._length[clients]

    def are_open(self, clients: Ints, now: float) -> Bools:
        return now < self.closing(clients, now)

    def next_opening(self, clients: Ints, now: float) -> float:
        """The first among these, none of which is open now."""
        return float((self._latest_opening(clients, now) + _DAY).min(initial=np.inf))


class Fleet:
    """A client's value is that of the last group that gives it one, or else that of `clients.profiles`.

    Args:
        usual_speed: The seconds for a step of every client, if the experiment gives no speed or bandwidth at all.

    Attributes:
        hours: None if every client is always available.
    """

    def __init__(self, server: "Server", remarks: Remarks, usual_speed: float = 0.0) -> None:
        settings = server.settings.clients
        self._seed = server.plan.seed
        self._keys = server.clients.keys
        self._deadline = settings.deadline or np.inf
        self._columns: dict[str, Floats] = {}
        self.hashes: dict[str, str] = {}
        if settings.profiles is not None:
            from fedkeel.server.time.profiles import read_profiles

            profiles = read_profiles(settings.profiles, server.clients, self._seed, remarks)
            self._columns = profiles.columns
            self.hashes = {"content of clients.profiles": profiles.digest}
        self._by_group: dict[str, list[tuple[Bools, float | Distribution]]] = {}
        for group, members in server.assigner.groups:
            given = group.timing
            if group.hours is not None:
                given["from_hour"], given["to_hour"] = given.pop("hours")
            for key, value in given.items():
                self._by_group.setdefault(key, []).append((members, number_or_distribution(value, key)))
        self.has_bandwidth = self._has("upload_mbps") or self._has("download_mbps")
        self._usual_speed = 0.0 if self.has_bandwidth or self._has("seconds_per_step") else usual_speed
        self.hours = self._hours() if self._has("from_hour") else None
        if self._has("hours_shift") and self.hours is None:
            raise IgnoredOption("clients.groups", "has an hours_shift, which would be ignored: no client has hours.")

    def _has(self, key: str) -> bool:
        return key in self._columns or key in self._by_group

    def _values(self, key: str, clients: Ints, visits: Keys, default: float) -> Floats:
        values = self._columns[key][clients] if key in self._columns else np.full(len(clients), np.nan)
        for members, source in self._by_group.get(key, ()):
            chosen = members[clients]
            if not isinstance(source, Distribution):
                values[chosen] = source
            elif source.per == "visit":
                values[chosen] = source.draw(streams.derive(visits[chosen], key))
            else:
                values[chosen] = source.draw(streams.derive(self._seed, key, self._keys[clients[chosen]]))
        return np.where(np.isnan(values), default, values)

    def _of_everyone(self, key: str, default: float) -> Floats:
        return self._values(key, np.arange(len(self._keys)), self._keys, default)

    def _hours(self) -> Hours:
        start, end = (self._of_everyone(key, np.nan) for key in ("from_hour", "to_hour"))
        return Hours(start, end, self._of_everyone("hours_shift", 0))

    def takes_no_time(self) -> Bools:
        """For each client."""
        instant: Bools = self._of_everyone("seconds_per_step", self._usual_speed) == 0
        for key in ("upload_mbps", "download_mbps"):
            instant &= np.isinf(self._of_everyone(key, np.inf))
        return instant

    def visits(self, work: Work, now: float, bytes_down: Floats | int, bytes_up: int) -> tuple[Floats, Bools]:
        """When each visit that begins now ends, and whether the deadline or its client's hours cut it off."""
        seconds = work.steps * self._values("seconds_per_step", work.clients, work.keys, self._usual_speed)
        for key, size in (("download_mbps", bytes_down), ("upload_mbps", bytes_up)):
            if self._has(key):
                seconds = seconds + size / (_BYTES_IN_A_MEGABIT * self._values(key, work.clients, work.keys, np.inf))
        allowed = self._deadline if self.hours is None else self.hours.closing(work.clients, now) - now
        allowed = np.minimum(allowed, self._deadline)
        # Three steps of 0.1 s meet a deadline of 0.3 s.
        is_cut_off: Bools = seconds > allowed * (1 + 1e-12)
        return now + np.minimum(seconds, allowed), is_cut_off

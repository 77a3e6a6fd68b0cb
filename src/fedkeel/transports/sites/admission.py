"""Whether a site takes part in a run as it is asked to: by its own copy, its code, its policy and its operator."""

from dataclasses import replace
from pathlib import Path

from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import parse
from fedkeel.config.tables import Tables
from fedkeel.core.options import OptionError
from fedkeel.core.usercode import UserCode
from fedkeel.transports.sites import policy, run_config
from fedkeel.transports.sites.approval import Approvals
from fedkeel.transports.sites.gate import Signed
from fedkeel.transports.sites.held_code import HeldCode
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import TOPICS_ON_ROWS, Refusal, RunConfig


class Admission:
    """It reads no rows, and executes nothing but the file of an algorithm whose hash the site holds.

    Attributes:
        own: The site's copy of the experiment, with its own files.
    """

    def __init__(
        self, tables: Tables, files: dict[str, Path], records: Path, limits: Limits, hashes: dict[Path, str] | None
    ) -> None:
        self._references = run_config.references_by_key(tables)
        self.code = HeldCode(self._references, hashes)
        own = parse(tables, code=UserCode(read=self.code.read))
        if not own.engine.remote:
            raise OptionError("engine.name", 'should be "flower" in the experiment of a site.')
        self.own = replace(own, data=replace(own.data, **files))
        self._limits = limits
        self._approvals = Approvals(records)
        self._latest: tuple[RunConfig, Experiment] | None = None

    def admit(self, signed: Signed) -> Experiment:
        """The run's experiment as this site runs it. It is the same object for as long as the settings are the same."""
        request = signed.request
        terms = request.terms
        if request.command == "data" and request.topic not in TOPICS_ON_ROWS:
            raise Refusal.of_settings("malformed request", f"fedkeel data has no use for the topic {request.topic}.")
        run_config.check_code(terms, self.code.by_name)
        # The coordinator's list of files grows as it builds its model, which is no reason to read the rows again.
        key = terms.model_copy(update={"code": {}})
        if self._latest is None or self._latest[0] != key:
            experiment = run_config.accepted(terms, self.own, self._references, UserCode(read=self.code.read))
            if breaches := policy.breaches(experiment, self._limits):
                raise breaches[0]
        else:
            experiment = self._latest[1]
        if self._limits.approve_runs:
            self._approvals.check(signed, run_config.changes(terms, self.own), self.code.hashes)
            if (request.round or 0) > experiment.general.rounds:
                raise Refusal("other terms", f"Round {request.round} is beyond the rounds that were approved.")
        self._latest = key, experiment
        return experiment

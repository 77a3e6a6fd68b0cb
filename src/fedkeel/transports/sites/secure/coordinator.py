"""The coordinator's end of a secure sum: one exchange, or two under a quorum, and more after a site has restarted."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedkeel.aggregation.fixed_point import UNUSABLE
from fedkeel.core.phrases import some
from fedkeel.core.state import State
from fedkeel.errors import SiteError
from fedkeel.server.secure_sum import FEWEST_CLIENTS
from fedkeel.transports.sites.messages import Topic
from fedkeel.transports.sites.rpc import RpcCall, RpcClient
from fedkeel.transports.sites.secure import masks, words
from fedkeel.transports.sites.secure.messages import SessionKey, SiteWeights, SumAnswer, SumRequest, UnmaskBody
from fedkeel.transports.sites.secure.primitives import KEY_BYTES, Words
from fedkeel.transports.sites.settings import FlowerSettings
from fedkeel.transports.sites.wire import Malformed, Message, Tensors, conformed, packed_size, parsed

_TEXT_BYTES_FOR_A_SITE = 1024
_ATTEMPTS_THAT_A_RESUME_TAKES = 2
"""One to fetch the keys, and one to learn in which sum the replies were before."""

_Answers = dict[int, tuple[SumAnswer, Words | None]]


class SameSitesNeeded(SiteError):
    """A sum that cannot be finished until a site is back."""


@dataclass(frozen=True)
class SumCall:
    """One question to several sites, by their positions, whose answers are words of this `form`."""

    topic: Topic
    round: int
    questions: Mapping[int, tuple[Message, Tensors]]
    weights: Mapping[int, SiteWeights]
    form: Tensors
    shapes: words.Shapes


@dataclass(frozen=True)
class Total:
    """`ticket` is that of the request which these `sites` answered."""

    words: State
    sites: list[int]
    ticket: int


class SecureSums:
    def __init__(self, rpc: RpcClient, settings: FlowerSettings) -> None:
        self._rpc = rpc
        self._settings = settings
        self._names = settings.sites
        self._session = secrets.token_hex(16)
        self._keys: dict[int, SessionKey] = {}

    def total(self, call: SumCall) -> Total:
        quorum = max(FEWEST_CLIENTS, min(self._settings.quorum or len(self._names), len(call.questions)))
        is_bound = False
        for attempts_left in reversed(range(self._settings.attempts + _ATTEMPTS_THAT_A_RESUME_TAKES)):
            terms = self._terms(call, quorum)
            ticket, answers = self._first_exchange(call, terms, is_bound)
            masked = {site: each for site, (_, each) in answers.items() if each is not None}
            if earlier := self._earlier_sum(call, answers):
                call = replace(call, questions={site: call.questions[site] for site in earlier})
                quorum = len(earlier)
                is_bound = True
                continue
            # A site that has just given its key is worth another attempt, though the others would be enough.
            if len(masked) < quorum or (len(masked) < len(answers) and attempts_left > 1):
                continue
            total: Words | None = np.sum([*masked.values()], 0)
            if terms.has_self_masks and total is not None:
                total = self._second_exchange(total, terms, ticket, list(masked))
            if total is not None:
                return Total(self._checked(words.shaped_like(total, call.form), len(masked)), list(masked), ticket)
        raise SiteError(
            f"The secure sum ({call.topic}) could not be finished, since sites kept starting again with new keys. See "
            "their logs, then start the run again with --resume."
        )

    def _terms(self, call: SumCall, quorum: int) -> SumRequest:
        keys = {self._names[site]: self._keys[site] for site in call.questions if site in self._keys}
        return SumRequest(
            session=self._session,
            round=call.round,
            asked={self._names[site]: call.weights[site] for site in call.questions},
            keys=keys if len(keys) >= quorum else {},
            quorum=quorum,
            shapes={name: list(shape) for name, shape in call.shapes.items()},
        )

    def _ask(self, call: RpcCall[tuple[SumAnswer, Words | None]]) -> _Answers:
        answers = self._rpc.ask(call)
        self._keys |= {site: told.new_key for site, (told, _) in answers.items() if told.new_key is not None}
        return answers

    def _first_exchange(self, call: SumCall, terms: SumRequest, is_bound: bool) -> tuple[int, _Answers]:
        def read(site: int, body: str, tensors: Tensors) -> tuple[SumAnswer, Words | None]:
            told = parsed(SumAnswer, body)
            if told.new_key is not None or told.summed_with is not None:
                if told.summed_with is not None and not self._could_be_a_sum(told.summed_with, site):
                    raise Malformed("it was in no such sum")
                return told, None
            if self._names[site] not in terms.keys:
                raise Malformed("it has no masks")
            return told, words.flattened(conformed(tensors, call.form))

        # Without keys nobody trains, so the model need not travel.
        questions = {site: (body, sent if terms.keys else State()) for site, (body, sent) in call.questions.items()}
        limit = packed_size(call.form) + _TEXT_BYTES_FOR_A_SITE * len(self._names)
        asking = RpcCall(call.topic, questions, read, limit, terms.quorum, secure_sum=terms)
        try:
            answers = self._ask(asking)
        except SiteError as failure:
            if is_bound or (asking.answers and terms.keys and not terms.has_self_masks):
                raise self._same_sites_needed(failure, list(call.questions), is_bound) from None
            raise
        return asking.ticket, answers

    def _could_be_a_sum(self, names: list[str], site: int) -> bool:
        return len({*names}) >= FEWEST_CLIENTS and self._names[site] in names and {*names} <= {*self._names}

    def _earlier_sum(self, call: SumCall, answers: _Answers) -> list[int]:
        """The sites of an earlier attempt at this sum, if there was one that none of them disputes."""
        claims = {
            site: sorted({*map(self._names.index, told.summed_with)})
            for site, (told, _) in answers.items()
            if told.summed_with is not None
        }
        for sites in claims.values():
            if all(site in call.questions and claims.get(site, sites) == sites for site in sites):
                return sites
        if claims:
            raise SameSitesNeeded(
                f"The replies of {some(self._names[site] for site in claims)} ({call.topic}) have been in a sum of "
                "other sites than this round has, and they will not be in a second. Start a new run."
            )
        return []

    def _second_exchange(self, total: Words, terms: SumRequest, ticket: int, sites: list[int]) -> Words | None:
        """None if a site has started again since the first, and so has forgotten its seed."""

        def read(site: int, body: str, tensors: Tensors) -> tuple[SumAnswer, Words | None]:
            told = parsed(SumAnswer, body)
            if told.new_key is None and len(told.confirmations) != 2 * KEY_BYTES * (len(sites) - 1):
                raise Malformed("it has no confirmation for each other site")
            return told, None

        body = UnmaskBody(ticket=ticket, answered=[self._names[site] for site in sites])
        limit = _TEXT_BYTES_FOR_A_SITE * len(self._names)
        asking = RpcCall("unmask", dict.fromkeys(sites, (body, State())), read, limit, len(sites), secure_sum=terms)
        try:
            answers = self._ask(asking)
        except SiteError as failure:
            raise self._same_sites_needed(failure, sites, is_bound=True) from None
        if any(told.new_key is not None for told, _ in answers.values()):
            return None
        disclosures = {
            self._names[site]: masks.Disclosure(bytes.fromhex(told.ciphertext), bytes.fromhex(told.confirmations))
            for site, (told, _) in answers.items()
        }
        try:
            return masks.unmasked(total, terms.keys, disclosures)
        except ValueError as failure:
            raise _not_cancelled(str(failure)) from None

    def _same_sites_needed(self, failure: SiteError, sites: list[int], is_bound: bool) -> SiteError:
        text = (
            f"{failure}\nThis secure sum needs {some(self._names[site] for site in sites)}, whatever engine.quorum "
            "says: a second sum without one of them could give that site's reply away. If one is gone for good, write "
            "a new deployment for the others, with model.weights set to this run's folder."
        )
        return SameSitesNeeded(text) if is_bound else SiteError(text)

    def _checked(self, total: State, sites: int) -> State:
        if not 0 <= int(total[UNUSABLE]) <= sites:
            raise _not_cancelled("the sum is random")
        return total


def _not_cancelled(found: str) -> SiteError:
    return SiteError(
        f"The sites' masks did not cancel: {found}. A site has sent other words than the protocol gives, and a secure "
        "sum cannot tell which. Nothing of this sum was used. Compare the sites' audit logs, then resume the run."
    )

"""A site's end of secure aggregation. What it computes from its rows leaves only under masks that it uses once."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedkeel.aggregation.fixed_point import ONE_WORD, UNUSABLE
from fedkeel.core.atomic_files import write_whole
from fedkeel.core.state import State, unnest
from fedkeel.data.examples import fingerprint
from fedkeel.server.secure_sum import Weights, words_of
from fedkeel.transports.sites.client import SiteClient
from fedkeel.transports.sites.disk import Disk, lost_state
from fedkeel.transports.sites.messages import Refusal, Reply, Request
from fedkeel.transports.sites.secure import words
from fedkeel.transports.sites.secure.masks import Masks
from fedkeel.transports.sites.secure.messages import SumAnswer, SumRequest, UnmaskBody
from fedkeel.transports.sites.secure.session import Session
from fedkeel.transports.sites.signatures import SiteKeys
from fedkeel.transports.sites.wire import Tensors, parsed

log = logging.getLogger("fedkeel.site")

TOPICS = "train", "score", "final", "unmask"
"""Those that this answers in a run with `updates.secure`."""

MOST_SCORES = 1 << 26


class _EarlierSum:
    """The sites in whose sum one reply has been. Two sums that differ by a site would give that site's reply away.

    It is on disk because a resumed run asks for the same replies again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def sites(self) -> list[str] | None:
        try:
            sites: list[str] = json.loads(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            raise lost_state(self._path, "is damaged") from None
        return sites

    def record(self, sites: list[str]) -> None:
        if (earlier := self.sites) is None:
            write_whole(self._path, json.dumps(sites).encode())
        elif earlier != sites:
            raise Refusal(
                "other sum", f"This reply has been in a sum of {earlier}, and is now wanted in one of {sites}."
            )


@dataclass(frozen=True)
class _Masked:
    """The latest reply. It is kept, since one that was computed again might differ, under the same masks."""

    request: Request
    digest: str
    reply: Reply
    masks: Masks
    earlier: _EarlierSum


class SecureSite:
    def __init__(self, name: str, keys: SiteKeys, min_sites: int) -> None:
        self._name = name
        self._keys = keys
        self._min_sites = min_sites
        self._session: Session | None = None
        self._latest: _Masked | None = None

    def reply(self, request: Request, tensors: Tensors, client: SiteClient, disk: Disk) -> Reply:
        if (terms := request.secure_sum) is None:
            raise Refusal(
                "other sum", f"The run has updates.secure, and the coordinator asks for {request.topic} as it is."
            )
        if terms.quorum < self._min_sites:
            detail = f"A sum of {terms.quorum} sites would be enough, and this site's min_sites is {self._min_sites}."
            raise Refusal("few sites", detail)
        session = self._session_for(request, terms)
        if terms.keys.get(self._name) != session.key:
            return Reply(SumAnswer(new_key=session.key))
        if request.topic == "unmask":
            return Reply(self._disclosure(parsed(UnmaskBody, request.body)))
        return self._masked(request, terms, tensors, session, client, disk)

    def _session_for(self, request: Request, terms: SumRequest) -> Session:
        scope = request.terms.run, terms.session, request.terms.tables["engine"]["sites"]
        if self._session is None or self._session.scope != scope:
            self._session = Session(self._name, self._keys, *scope)
            self._latest = None
        return self._session

    def _masked(
        self, request: Request, terms: SumRequest, tensors: Tensors, session: Session, client: SiteClient, disk: Disk
    ) -> Reply:
        digest = _digest(sorted(tensors), fingerprint(*(tensors[name] for name in sorted(tensors))).hex())
        if (latest := self._latest) is not None and request.ticket <= latest.request.ticket:
            if (request, digest) != (latest.request, latest.digest):
                raise Refusal("overtaken")
            return latest.reply
        cohort = sorted(terms.keys)
        if len(cohort) < terms.quorum or not terms.keys.keys() <= terms.asked.keys():
            raise Refusal(
                "other sum", f"The cohort {cohort} is not {terms.quorum} or more of the sites that are asked."
            )
        shared = session.shared_with(terms.keys)
        earlier = _EarlierSum(disk.sums / f"{_digest(request.topic, request.body, digest)}.json")
        if (sites := earlier.sites) is not None and (terms.has_self_masks or sites != cohort):
            return Reply(SumAnswer(summed_with=sites))

        plain, state = self._words(request, terms, tensors, client, disk)
        if not terms.has_self_masks:
            earlier.record(cohort)
        common = request.model_dump_json(include={"topic", "ticket", "terms", "agreement", "secure_sum"})
        masks = Masks(self._name, shared, _digest(common, digest), terms.has_self_masks)
        reply = Reply(SumAnswer(), words.shaped_like(masks.added_to(words.flattened(plain)), plain), state)
        self._latest = _Masked(request, digest, reply, masks, earlier)
        return reply

    def _words(
        self, request: Request, terms: SumRequest, tensors: Tensors, client: SiteClient, disk: Disk
    ) -> tuple[State, State | None]:
        """The reply before it is masked, and the state that it leaves."""
        own = terms.asked[self._name]
        if request.topic != "train":
            if words.numbers_in(terms.shapes) > MOST_SCORES:
                raise Refusal("other sum", f"The coordinator asks for over {MOST_SCORES:,} sums of scores.")
            scores = words.of_scores(client.reply(request, tensors).tensors, terms.shapes, own.in_population)
            if scores[UNUSABLE]:
                log.error("This site's scores are not finite, so it sends zeros.")
            return scores, None
        trained = client.reply(request, tensors)
        weights = Weights(np.array([own.in_cohort]), np.array([own.in_population]), np.array([own.rows]))
        result = client.as_received(request, tensors, trained.tensors)
        plain = words.first_row(words_of(result, weights, unnest(tensors, "buffer"), client.device))
        if not plain[UNUSABLE]:
            return plain, trained.state
        log.error(
            "This site's reply in round %s is not finite, or has a number beyond %.2g, so it sends zeros.",
            terms.round,
            ONE_WORD.limit,
        )
        # The coordinator cannot tell who sent zeros, and goes on from this request's version of the state.
        return plain, None if trained.state is None else disk.load(request.base)

    def _disclosure(self, body: UnmaskBody) -> SumAnswer:
        latest = self._latest
        if latest is None or latest.request.ticket != body.ticket:
            raise Refusal("overtaken")
        terms = latest.request.secure_sum
        assert terms is not None
        answered = {*body.answered}
        is_enough = len(answered) >= terms.quorum and self._name in answered and answered <= terms.keys.keys()
        if not (terms.has_self_masks and is_enough):
            raise Refusal("other sum", f"{sorted(answered)} is not this site and enough others of its cohort.")
        latest.earlier.record(sorted(answered))
        disclosure = latest.masks.disclosure(answered)
        return SumAnswer(ciphertext=disclosure.ciphertext.hex(), confirmations=disclosure.confirmations.hex())


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

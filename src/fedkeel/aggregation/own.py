"""An aggregator from the user's own code."""

from dataclasses import dataclass

import torch

from fedkeel.aggregation.rule import Replies, Rule, RuleResult
from fedkeel.core.own_code import Own, Role
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class OwnRule(Own, Rule):
    """[A function or class](plug-ins.md#aggregators) from the `[n, d]` updates to `[d]`."""

    role = Role("aggregator", ("updates",), ("ids", "rows", "losses", "start", "model", "shapes", "round", "rng"))

    def combine(self, replies: Replies, memory: State) -> RuleResult:
        """An instance keeps its own state, which the run checkpoints."""
        plug_in = self.plug_in
        rows = replies.rows
        n, d = rows.shape
        offers = {**replies.offers, "start": replies.base.clone}
        returned = plug_in(rows, offers=offers, occasion=(replies.key,), device=rows.device)
        is_pair = type(returned) is tuple and len(returned) == 2
        expected = f"one update of shape [{d}]"
        update = plug_in.tensor(returned[0] if is_pair else returned, expected).to(rows)
        if update.shape != (d,):
            advice = " Of torch.median and the like, take .values." if isinstance(returned, tuple) else ""
            raise plug_in.wrong(f"should return {expected}, not {list(update.shape)}.{advice}")
        if not update.isfinite().all():
            raise plug_in.wrong(f"returned NaN or infinity in round {replies.offers['round']()}, from finite updates.")
        if not is_pair:
            return RuleResult(update)
        expected = f"after its update {n} Booleans, which say whose updates it kept"
        kept = plug_in.tensor(returned[1], expected)
        if kept.shape != (n,) or kept.dtype != torch.bool:
            raise plug_in.wrong(f"should return {expected}, not {kept.dtype} of shape {list(kept.shape)}.")
        return RuleResult(update, kept.cpu().numpy())

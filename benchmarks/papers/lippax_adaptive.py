"""What is said of `lippax_adaptive`, without a source. Solvers are tuned as in solvers.py."""

import math
from dataclasses import replace

import solvers

from papers.bench import Claim, count

_SHRINKAGE = 0.5
"""A residual falls linearly if each further stretch of rounds at least halves it."""


def best_run(bench, trial, solver):
    if bench.tiny:
        trial = replace(trial.but({"rounds": 1}), rates=(solvers.FIRST_RATE,) * 2)
    return trial.best_run(solvers.SOLVERS[solver], 0)


def convergence(bench):
    stretch = bench.size(60)
    game = {"data.name": "strongly_monotone", "data.heterogeneity": 0.5, "local.steps": 5, "algorithm": None}
    game |= {"rounds": 4 * stretch, "evaluate_every": stretch}
    for title, solver in (("It", "lippax_adaptive"), ("With our drift correction it", "lippax_adaptive, corrected")):
        history = bench.run(solver.replace(", ", "-"), "bilinear", game | solvers.SOLVERS[solver]).history
        residuals = [line["residual"] for line in history[stretch - 1 :: stretch]]
        linear = all(residuals[at + 1] <= _SHRINKAGE * residuals[at] for at in range(3))
        says = f"{title} converges linearly when clients differ: the residual every {stretch} rounds"
        yield Claim(says, "yes", ", ".join(f"{residual:.2g}" for residual in residuals), linear)


def kilobytes(run):
    return (
        sum(line["bytes_up"] + line["bytes_down"] for line in run.history[: run.reached]) / 1000
        if run.reached
        else math.inf
    )


def against_ogda(bench):
    """Clients share one operator, since otherwise neither gets to the target. The better server rate counts."""
    fleet = solvers.PARTS["fleet"]["Mixed fleet, heterogeneity 0"]
    for title, trial in (("Exact devices", fleet.but({"clients.groups": None})), ("A noisy fleet", fleet)):
        ours = [best_run(bench, trial, solver) for solver in ("lippax_adaptive", "lippax_adaptive, server.lr 1")]
        runs = min(ours, key=kilobytes), best_run(bench, trial, "ogda")
        for what, published, share, cost in (
            ("rounds", "a third", 1 / 3, lambda run: run.reached or math.inf),
            ("kB", "41% less", 0.59, kilobytes),
        ):
            mine, ogda = map(cost, runs)
            says = f"{title}: its {what} to a residual of {trial.target:g}, against OGDA's"
            yield Claim(
                says, published, f"{count(mine)} against {count(ogda)}", mine < math.inf and mine <= share * ogda
            )


def skew(bench):
    def lead(alpha):
        trial = solvers.DIGITS.but({"partition.alpha": alpha})
        ogda, ours = (solvers.last_residual(best_run(bench, trial, solver)) for solver in ("ogda", "lippax_adaptive"))
        return ogda / ours

    strong, mild = lead(0.1), lead(0.5)
    says = "It gains most under strong skew: OGDA's residual over its own, at Dirichlet 0.1 and 0.5"
    yield Claim(says, "yes", f"{strong:.2f} and {mild:.2f}", strong > max(mild, 1))


PARTS = {"convergence": convergence, "ogda": against_ogda, "skew": skew}

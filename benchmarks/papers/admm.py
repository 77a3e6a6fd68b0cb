"""What is said of inexact ADMM on logistic regression with one class a client."""

from papers.bench import Claim, count, rounds_to

DISTANCES = 0.1, 0.001


def rounds(bench):
    """Each method gets the rate that is soonest at each distance. ADMM balances its own rho."""
    for distance in DISTANCES:

        def soonest(name, distance=distance):
            def cost(rate):
                changes = {"rounds": bench.size(150), "evaluate_every": 1, "algorithm.name": name, "local.lr": rate}
                run = bench.run(f"{name}-{rate:g}", "admm-logistic", changes)
                return rounds_to(run, distance), run.status == "diverged", run.final["distance"]

            return cost(bench.rate(cost, 0.3))[0]

        admm, fedavg = soonest("admm"), soonest("fedavg")
        says = f"ADMM needs fewer rounds than FedAvg, to within {distance:g} of the solution"
        yield Claim(says, "a third fewer", f"{count(admm)} against {count(fedavg)}", admm < 0.75 * fedavg)


def cost(bench):
    """Gradients are counted, because they do not depend on the machine."""
    changes = {"rounds": bench.size(30), "algorithm.rho": 0.1}
    inexact = bench.run("inexact", "admm-logistic", changes | {"local.steps": 5})
    exact = bench.run("exact", "admm-exact", changes)
    few, many = (run.records["steps"].to_numpy().mean() for run in (inexact, exact))
    ours = f"{few / many:.2f}: {few:.0f} gradients against {many:.0f}"
    yield Claim("An inexact round's cost, as a share of an exact one's", "0.1", ours, few / many <= 0.2)


PARTS = {"rounds": rounds, "cost": cost}

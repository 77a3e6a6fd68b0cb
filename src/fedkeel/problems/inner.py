"""Finding the module on rows that a problem is built around."""

from fedkeel.core.problem import Problem
from fedkeel.problems.games.problem import GameProblem
from fedkeel.problems.personal import PersonalProblem
from fedkeel.problems.supervised import SupervisedProblem


def supervised_in(problem: Problem) -> SupervisedProblem | None:
    if isinstance(problem, PersonalProblem):
        return problem.whole
    if isinstance(problem, GameProblem):
        return problem.supervised
    return problem if isinstance(problem, SupervisedProblem) else None

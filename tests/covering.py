"""A few combinations of values in which every pair that can occur does."""

import itertools
import random


def pairs_in(case):
    return set(map(frozenset, itertools.combinations(case.items(), 2)))


def covering(factors, completed, costly=()):
    """Cases that hold every allowed pair, and the pairs that are not allowed. A pair is two (factor, value) items.

    Args:
        factors: The values of each factor.
        completed: For values of some factors, an allowed case that has them, or None if there is none.
        costly: The factors of which earlier values are cheaper, and so are taken where no pair is gained.
    """
    rng = random.Random(0)
    items = [[(factor, value) for value in values] for factor, values in factors.items()]
    # The largest factors decide how many cases it takes, so their pairs come first.
    items.sort(key=len, reverse=True)
    every = [pair for one, other in itertools.combinations(items, 2) for pair in itertools.product(one, other)]
    refused = [pair for pair in every if completed(dict(pair)) is None]
    impossible = set(map(frozenset, refused))
    missing, cases = set(map(frozenset, every)) - impossible, []
    for pair in every:
        if frozenset(pair) not in missing:
            continue
        case = dict(pair)
        for choices in rng.sample(items, len(items)):
            if choices[0][0] in case:
                continue
            made = {item: {frozenset((item, held)) for held in case.items()} for item in choices}
            order = choices if choices[0][0] in costly else rng.sample(choices, len(choices))
            possible = [item for item in order if not made[item] & impossible]
            possible.sort(key=lambda item, made=made: -len(made[item] & missing))
            case |= [next(item for item in possible if completed(case | dict([item])) is not None)]
        missing -= pairs_in(case)
        cases.append(case)
    return cases, refused

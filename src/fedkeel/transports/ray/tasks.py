"""Independent jobs as Ray tasks, which Ray places, and runs again if their node is lost."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import ray
from ray.exceptions import NodeDiedError, RayError, WorkerCrashedError

from fedkeel.transports.ray import pool
from fedkeel.transports.ray.failures import LOSSES, MOST_LOSSES, as_error, too_many_losses
from fedkeel.transports.ray.session import Resources

Out = TypeVar("Out")

_SECONDS_BETWEEN_LOOKS = 1


def _perform(job: Callable[[], Out]) -> Out:
    return job()


def spread(jobs: Sequence[Callable[[], Out]], resources: Resources) -> Iterator[Out]:
    """Each job's result as it ends, with at most `resources.count` of them under way."""
    # With no limit on calls, a worker that has a GPU is used again too, and keeps the rows that it has read.
    task: Any = ray.remote(max_calls=0, max_retries=MOST_LOSSES - 1, **resources.each)(_perform)
    waiting = iter(jobs)
    running: list[Any] = []
    try:
        while running := running + [task.remote(job) for job in islice(waiting, resources.count - len(running))]:
            ended, running = _first_to_end(running, resources)
            yield ray.get(ended)
    except (*LOSSES, NodeDiedError, WorkerCrashedError) as loss:
        raise too_many_losses(loss) from None
    except RayError as failure:
        raise as_error(failure) from None
    finally:
        # On a cluster that outlives this call they would go on writing to their folders.
        for reference in running:
            ray.cancel(reference, force=True)


def _first_to_end(running: list[Any], resources: Resources) -> tuple[Any, list[Any]]:
    """And the others. Ray would wait for ever for a kind of node that the cluster no longer has."""
    last_possible = time.monotonic()
    while True:
        ended, others = ray.wait(running, timeout=_SECONDS_BETWEEN_LOOKS)
        if ended:
            return ended[0], others
        if Resources.on_cluster(resources.gpu).count:
            last_possible = time.monotonic()
        elif time.monotonic() - last_possible > pool.SECONDS_WITHOUT_ACTORS:
            raise resources.lacking(pool.SECONDS_WITHOUT_ACTORS)

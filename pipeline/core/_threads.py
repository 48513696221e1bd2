"""Threads that write tensors, with the same bits for any number of them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def single_threaded() -> Iterator[int]:
    """Keep torch's own operations on one thread, as their bits may vary with the count.

    Yields the count that was set.
    """
    count = torch.get_num_threads()
    if count > 1:
        torch.set_num_threads(1)
    try:
        yield count
    finally:
        if count > 1:
            torch.set_num_threads(count)


class _ThisThread(Executor):
    """Runs each job as it is submitted."""

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(job(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


@contextmanager
def workers(targets: Iterable[Tensor]) -> Iterator[Executor]:
    """As many threads as torch would use. Jobs that have not started by the end are dropped."""
    with single_threaded() as count:
        pool: Executor = _ThisThread()  # MPS crashes when two threads use it at once
        if all(tensor.is_cpu or tensor.is_cuda for tensor in targets):
            # A new thread takes up torch's count, for BLAS too, when it first asks for it.
            pool = ThreadPoolExecutor(count, "trainprep-init", torch.get_num_threads)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)

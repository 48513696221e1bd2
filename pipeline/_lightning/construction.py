"""A network that `configure_model` both constructs and shards.

Lightning has no hook between the two. So the constructor runs with its fills held, and the first
call that shards anything is the moment for the stages.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from trainprep._compat.shards import before_sharding
from trainprep._compat.torch import meta_as_cpu, modules_in_calls, reseed_quietly, sparing_loops
from trainprep._lightning.session import Session
from trainprep._run.network import find_network
from trainprep._run.ranks import current_ranks
from trainprep._run.recording import give_up
from trainprep.core._walk import Tree, unwrap


class Construction:
    """Calls `run_stages` at that moment, once the session has the constructor's fills."""

    def __init__(self, module: Any, session: Session, run_stages: Callable[[], None]) -> None:
        self._module, self._session, self._run_stages = module, session, run_stages
        self._recording = ExitStack()
        self._own_state = torch.get_rng_state()
        # Each rank draws a part of one model, whatever its own seed.
        self._state = current_ranks().from_first(torch.get_rng_state)
        build: Any = session.recipe.steps[0].cls
        self._fills, self._has_drawn = build.HeldFills(), False

    def run(self, configure: Callable[[], None]) -> None:
        with self._recording as stack:
            torch.set_rng_state(self._state)
            stack.callback(self._leave_generator)
            stack.enter_context(self._fills.holding(plain_bits=True))
            stack.enter_context(meta_as_cpu(type(self._module)))
            stack.enter_context(before_sharding(self._begin))
            stack.callback(give_up.reset, give_up.set(self._give_up))
            configure()
            if give_up.get() is not None:  # nothing was sharded, as is usual on one device
                self._give_up()

    def _leave_generator(self) -> None:
        if not self._has_drawn:
            torch.set_rng_state(self._own_state)
            reseed_quietly()  # or the next constructor would draw the same numbers
        elif not torch.equal(self._own_state, self._state):
            torch.set_rng_state(self._own_state)

    def _give_up(self) -> None:
        """Leave everything as a plain constructor does."""
        torch.randperm(0)  # a draw that cannot wait brings the generator up to date
        self._has_drawn = True
        self._recording.close()
        self._fills.release(self._module)

    def _begin(self) -> None:
        if not self._session.is_built(self._module):
            self._attach(modules_in_calls(self.run))
        if not self._session.is_built(self._module):
            self._give_up()
            return
        self._recording.close()
        network = find_network(self._module, self._session.root)
        assert network is not None
        self._session.constructed = self._fills.deferred, self._fills.finish(unwrap(network))
        with sparing_loops([node.value for node in Tree(network, tensors=False).modules]):
            self._run_stages()

    def _attach(self, variables: list[nn.Module]) -> None:
        """The network may be in a variable until it is sharded, and is then the largest one."""
        tree, name = Tree(self._module, tensors=False), self._session.root.partition(".")[0]
        loose = [each for each in variables if tree.find(each) is None]
        if name and loose and find_network(self._module, name) is None:
            setattr(self._module, name, max(loose, key=lambda each: len(Tree(each).nodes)))

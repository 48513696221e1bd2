import copy
import pickle
import threading

import pytest
import torch
from torch import nn

from trainprep.core import Batch, Listener, RecipeError, trace


class Log(Listener):
    def __init__(self):
        self.events = []

    def enter_module(self, call):
        self.events.append(f"> {call.path}:{call.number}")

    def leave_module(self, call):
        self.events.append(f"< {call.path}" + ("" if call.returned else " raised"))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)

    def forward(self, x):
        return self.fc(self.fc(x).relu())


X = torch.ones(3, 2)


def test_events_nest_as_the_calls_do():
    class Everything(Log):
        def enter_function(self, call):
            self.events.append(f"{call.name} in {call.parent.path!r}")

        def leave_operator(self, call):
            if call.function is torch.ops.aten.addmm.default:
                self.events.append(f"addmm gave {list(call.output.shape)}")

    model, log = Twice(), Everything()
    with trace(model, log):
        model(X)
    layer = ["linear in 'fc'", "addmm gave [3, 2]", "< fc"]
    assert log.events == ["> :0", "> fc:0", *layer, "relu in ''", "> fc:1", *layer, "< "]


def test_a_listener_is_not_traced_and_may_replace_an_output():
    class Doubling(Log):
        def leave_module(self, call):
            if call.path == "fc":
                call.output = call.module(*call.args) + call.output

        def enter_function(self, call):
            self.events.append(call.name)

        def enter_operator(self, call):
            assert call.function is not torch.ops.aten.add.Tensor

    model, log = Twice(), Doubling()
    expected = 2 * model.fc((2 * model.fc(X)).relu())
    with trace(model, log):
        output = model(X)
    assert torch.equal(output, expected)
    assert log.events == ["> :0", "> fc:0", "linear", "relu", "> fc:1", "linear"]


def test_a_call_surrounds_the_modules_own_hooks():
    class Arguments(Listener):
        def enter_module(self, call):
            seen.append(call.args[0].item())

        enter_forward = enter_module

        def leave_module(self, call):
            seen.append(call.output.item())

    model, seen = nn.Identity(), []
    model.register_forward_pre_hook(lambda module, args: args[0] + 1)
    model.register_forward_hook(lambda module, args, output: output * 10)
    with trace(model, Arguments()):
        model(torch.tensor(1))
    assert seen == [1, 2, 20]


def test_an_exception_ends_its_calls_and_no_hook_stays():
    model, log = Twice(), Log()
    with trace(model, log):
        try:
            model(torch.ones(3, 5))
        except RuntimeError:
            model.fc(X)
    assert log.events == ["> :0", "> fc:0", "< fc raised", "<  raised", "> fc:1", "< fc"]
    with pytest.raises(RuntimeError), trace(model, log):
        model(torch.ones(3, 5))
    log.events.clear()
    model(X)
    assert log.events == []


def test_scripted_and_compiled_modules_are_seen():
    def never(graph, inputs):
        raise AssertionError("compiled")

    scripted = torch.jit.script(nn.Linear(2, 2))
    model, log = torch.compile(nn.Sequential(scripted, nn.ReLU()), backend=never), Log()
    with trace(model, log):
        model(X)
    assert log.events == ["> :0", "> 0:0", "< 0", "> 1:0", "< 1", "< "]


@pytest.mark.parametrize("event", [name for name in vars(Listener) if not name.startswith("_")])
def test_a_listeners_exception_is_not_blamed_on_the_batch(event):
    class Halving(nn.Module):
        def forward(self, x):
            return x // 2  # torch turns a TypeError in here into "unsupported operand"

    def fail(self, call):
        raise TypeError("a bug")

    model, listener = Halving(), type("Buggy", (Listener,), {event: fail})()
    with pytest.raises(TypeError, match=r"^a bug$"), trace(model, listener):
        Batch((X,)).run(model)


@pytest.mark.parametrize(
    ("model", "code"),
    [
        (nn.Linear(5, 5), "forward_failed"),
        (nn.Module(), "no_forward"),
        (nn.Sequential(nn.Module()), "forward_failed"),
    ],
)
def test_the_models_own_exception_is_a_problem_with_a_code(model, code):
    with pytest.raises(RecipeError) as caught, trace(model, Log()):
        Batch((X,)).run(model)
    assert [problem.code for problem in caught.value.problems] == [code]


def test_a_copy_made_during_a_trace_holds_no_listener():
    model, log = Twice(), Log()
    log.lock = threading.Lock()  # it cannot be copied
    with trace(model, log):
        twin = copy.deepcopy(model)
    assert pickle.loads(pickle.dumps(twin))(torch.ones(2)).shape == twin(torch.ones(2)).shape
    assert log.events == []


def test_branches_that_run_in_threads_each_leave_with_their_own_output():
    entered, first_left = threading.Event(), threading.Event()

    class First(nn.Module):
        def forward(self, x, start):
            start()
            assert entered.wait(30)
            return x + 1

    class Second(nn.Module):
        def forward(self, x):
            entered.set()
            assert first_left.wait(30)
            return x + 2

    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = First(), Second()

        def forward(self, x):
            thread = threading.Thread(target=self.second, args=(x,))
            output = self.first(x, thread.start)
            first_left.set()
            thread.join()
            return output

    class Outputs(Listener):
        def leave_module(self, call):
            left.append((call.path, call.output.item()))

    model, left = Both(), []
    with trace(model, Outputs()):
        model(torch.zeros(()))
    assert left == [("first", 1), ("second", 2), ("", 1)]

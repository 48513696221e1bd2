import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import trainprep
from tests.helpers import record
from trainprep.stages._verify.statistics import Reading, count_outside, dense, measure, read


def reading(tensor, axis=-1):
    quick = Reading(tensor, axis)
    read([quick])
    if not quick.is_unreliable:
        return quick
    exact = Reading(tensor, axis, exact=True)
    read([exact])
    return exact


@given(
    shape=st.lists(st.sampled_from([1, 2, 7, 16, 33]), max_size=4),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    scale=st.sampled_from([1e-25, 1e-3, 1, 300, 1e25]),
    shift=st.sampled_from([0, 1, -1000]),
    flipped=st.booleans(),
)
def test_statistics_agree_with_float64(shape, dtype, scale, shift, flipped):
    torch.manual_seed(0)
    tensor = ((torch.randn(shape, dtype=torch.float64) + shift) * scale).to(dtype)
    tensor = tensor.transpose(0, -1) if flipped else tensor
    seen, values = reading(tensor).moments, tensor.double()[tensor.isfinite()]
    assert seen.non_finite == tensor.numel() - values.numel()
    if values.numel():
        assert (seen.low, seen.high) == (values.min().item(), values.max().item())
        assert seen.mean == pytest.approx(values.mean().item(), rel=1e-4, abs=1e-4 * scale)
        assert seen.std == pytest.approx(values.std(correction=0).item(), rel=2e-3, abs=0)


def test_non_finite_values_are_counted_exactly_and_masks_are_left_out():
    tensor = torch.ones(3 << 20)
    tensor[[5, 1 << 21]], tensor[9] = math.nan, math.inf
    tensor[10], tensor[11], tensor[-1] = -math.inf, torch.finfo().min, -7
    seen = reading(tensor)
    assert (seen.invalid, seen.moments.non_finite) == (3, 4)
    assert (seen.moments.low, seen.moments.high) == (-7, 1)


@pytest.mark.parametrize("side", [3, 16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_peaks_are_per_channel(side, layout):
    tensor = torch.randn(2, 5, side, side).contiguous(memory_format=layout)
    assert reading(tensor, 1).peaks.equal(tensor.abs().amax((0, 2, 3)))


@pytest.mark.parametrize(("shape", "axis"), [((4, 8, 32, 32), 1), ((4, 600, 8), -1)])
@pytest.mark.parametrize("late", [None, 0.0, 90.0])
def test_a_large_tensor_gives_its_dead_units_and_extremes(shape, axis, late):
    tensor = torch.randn(shape)
    if late is not None:  # one unit is silent but for its very last value
        tensor.select(axis, 7).zero_()
        tensor.view(-1)[-1] = late
    seen = reading(tensor, axis)
    assert (seen.peaks == 0).sum() == (late == 0)
    assert (seen.moments.low, seen.moments.high) == (tensor.min(), tensor.max())


def test_the_sample_visits_every_unit():
    assert len(reading(torch.arange(64.0).repeat(512, 1)).sample.unique()) == 64


def test_values_at_the_limits_count_as_outside():
    assert count_outside(torch.arange(10.0), 1, 7) == 5
    assert count_outside(torch.arange(10.0), -math.inf, 7) == 3


def test_unusual_tensors_are_read_or_passed_over():
    eye = torch.eye(3)
    tensors = [eye.to_sparse(), eye * 1j, eye.long(), eye.to(torch.float8_e4m3fn), eye * 1e-30]
    totals = [each.total for each in measure(tensors)]
    assert totals == pytest.approx([3, 3, 3, 3, 3e-30], rel=1e-6, abs=0)
    assert measure(tensors)[-1].squares == pytest.approx(3e-60, rel=1e-6, abs=0)
    assert dense(eye.to("meta")) is None and dense(eye[:0]) is None


def row_of(values):
    done = trainprep.prepare({"stages": {"verify": {"on_fail": "warn"}}}, nn.Identity(), values)
    return record(done.manifest, "verify")["details"]["layers"][0]


@pytest.mark.parametrize("size", [1, 2, 400])
def test_percentiles_leave_out_masks_and_non_finite_values(size):
    values = torch.randn(size, generator=torch.Generator().manual_seed(0))
    others = torch.tensor([math.nan, math.inf, -math.inf, torch.finfo().min])
    row = row_of(torch.cat([others, values])[None])
    assert list(row["percentiles"]) == ["1", "5", "25", "50", "75", "95", "99"]
    expected = {at: values.quantile(int(at) / 100).item() for at in row["percentiles"]}
    assert row["percentiles"] == pytest.approx(expected, rel=1e-4)
    assert sum(row["log_histogram"]["counts"]) == size
    linear = values.histc(16).tolist() if size > 1 else [1] + [0] * 15
    assert row["histogram"]["counts"] == linear


@pytest.mark.parametrize("shift", [0, 1000])
@pytest.mark.parametrize("floor", [-math.inf, 0, 1])
def test_an_outlier_does_not_squeeze_the_rest_into_one_bin(shift, floor):
    values = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)).clamp(min=floor)
    values[3, 7] = 25_000
    row = row_of(values + shift)
    assert row["histogram"]["high"] == 25_000 + shift
    assert sum(map(bool, row["histogram"]["counts"])) == 1
    assert sum(map(bool, row["log_histogram"]["counts"])) >= 4


def test_a_layer_without_a_finite_value_has_no_distribution():
    row = row_of(torch.full((4, 4), math.nan))
    assert row["histogram"] is row["log_histogram"] is row["percentiles"] is None

import dataclasses
import json
import math
import os
import shutil

import pytest
import torch
from torch import nn

import trainprep
from tests.helpers import ROOT, record
from tests.pipeline.guard_parts import recipe
from tests.pipeline.training_parts import Result
from trainprep._recipe.objective import Objective
from trainprep._report.charts import Chart, log_scale, signed_scale
from trainprep._report.fit import Fit
from trainprep._report.formats import folded, number
from trainprep._report.html import render_report, render_summary
from trainprep._report.series import series_of
from trainprep._report.step_overlay import StepOverlays
from trainprep._report.sweep import Sweep, read_job
from trainprep._run.manifest import new_manifest, new_record
from trainprep.core._curves import Curves

MARKUP = "<i id=mine>\"'&{{7*7}}</i>"
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Open a page. It must fetch nothing, log no error, and fit the window's width."""
    page, trouble = browser.new_page(viewport={"width": 1100, "height": 700}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request))

    def show(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    yield show
    page.close()
    assert trouble == []


def mlp(depth=4):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(8, 8), nn.ReLU())))


def manifest_of(stages, model=None, **keys):
    model = mlp() if model is None else model
    try:
        return trainprep.prepare({"stages": stages, **keys}, model, torch.randn(16, 8)).manifest
    except trainprep.TrainprepError as error:
        return error.manifest


def too_wide(std=30):
    rules = {
        "all": {"scheme": "kaiming_normal"},
        "wide": {"path": "4", "scheme": "normal", "std": std},
    }
    return {"init": {"rules": rules}, "verify": {"rules": {"small": {"max": 50, "min_std": 0.01}}}}


def sweep_of(directory, manifests, values, objective=None):
    jobs = []
    for index, (manifest, value) in enumerate(zip(manifests, values, strict=True)):
        folder = directory / f"job #{index}"
        folder.mkdir()
        if manifest is not None:
            (folder / "manifest.json").write_text(json.dumps(manifest))
            (folder / "report.html").write_text(render_report(manifest, ""), encoding="utf-8")
        jobs.append(read_job(index, folder, value))
    return Sweep(directory, list(values[0]), jobs, objective)


def test_paths_fold_by_index():
    paths = [f"h.{i}.conv1" for i in range(12)] + ["h.0.conv2", "h.5.conv2", "block_7", "fc"]
    assert folded(paths) == [
        ("h.{0..11}.conv1", 12),
        ("h.{0,5}.conv2", 2),
        ("block_7", 1),
        ("fc", 1),
    ]


def test_numbers():
    values = [12000, 1234.5, 0.012345678, -1e-7, 3e20, "nan", None]
    assert list(map(number, values)) == ["12,000", "1,234", "0.01235", "-1e-7", "3e20", "nan", ""]


@pytest.mark.parametrize("scale", [log_scale, signed_scale])
@pytest.mark.parametrize("values", [[], [0.0], [2.0, 2.0], [-1.7e308, 5e-324, 1e-9, 1.0, 1.7e308]])
def test_any_values_stay_on_the_chart_and_in_order(scale, values):
    chart = Chart("", ["a"], scale(values))
    heights = [chart.y(value) for value in values]
    assert heights == sorted(heights, reverse=True)
    assert all(0 < y <= chart.bottom for y in heights)
    assert chart.ticks


@pytest.mark.slow
def test_the_verdict_comes_first_and_a_finding_leads_to_its_layer(show):
    page = show(render_report(manifest_of(too_wide()), "seed: 0"))
    assert page.inner_text("body").startswith("Failed")
    ranges = page.locator(".chart").first
    bar, bound, flag = (
        ranges.locator(name).first.bounding_box()
        for name in (".bar.error", ".bound", ".flag.error")
    )
    assert bar["y"] < bound["y"] < bar["y"] + bar["height"]
    assert bar["x"] < flag["x"] + flag["width"] / 2 < bar["x"] + bar["width"]
    assert page.locator(".chart").count() == 3
    assert page.locator(".histograms .error code").first.inner_text() == "4"
    page.locator("#findings a").first.click()
    cells = page.locator("tr:target td").all_inner_texts()
    assert (cells[0], cells[1], cells[-1]) == ("4", "Linear", "init.wide")
    assert "{0,2,6}.weight" in page.inner_text("#stages")


def test_a_failure_that_was_waived_still_shows_in_the_verdict():
    stages = too_wide()
    stages["verify"]["on_fail"] = "warn"
    header = render_report(manifest_of(stages), "").partition("</header>")[0]
    assert "<b>Passed</b>" in header
    assert "failed</span> and <code>on_fail: warn" in header


@pytest.mark.slow
def test_it_shows_what_the_cut_removed(show):
    page = show(render_report(manifest_of({"prune": {"fetch": "1"}}), ""))
    assert "No stage checked the model" in page.inner_text("header")
    cut = page.inner_text("#stage2")
    assert "{2,4,6}" in cut
    assert "parameters kept\n25%" in cut


@pytest.mark.slow
def test_runs_that_measured_nothing_or_no_number(show):
    unborn = {**new_manifest("prep"), "error": {"kind": "recipe", "message": "model: is missing."}}
    assert "model: is missing." in show(render_report(unborn, "")).inner_text("header")

    source = {"model": {"_target_": mlp}, "inputs": {"input": {"shape": [2, 8]}}, "mode": "plan"}
    plan = trainprep.prepare({**source, "stages": too_wide()}).manifest
    header = show(render_report(plan, "")).inner_text("header")
    assert header.startswith("Planned")
    assert "verify · skipped" in header
    assert "passed" not in header.lower()

    model = mlp()
    nn.init.constant_(model[0].weight, torch.nan)
    page = show(render_report(manifest_of({"verify": {}}, model), ""))
    assert page.locator(".chart .dot.error").count() >= 1


@pytest.mark.slow
def test_users_text_stays_text(show, tmp_path):
    model = mlp()
    model.add_module(MARKUP, type(MARKUP, (nn.Tanh,), {})())
    note = {"rules": {MARKUP: {"always": True, "set": {"note": MARKUP + "x" * 400}}}}
    stages = {MARKUP: {"kind": "setattr", **note}, "verify": {"rules": {MARKUP: {"max": -9}}}}
    manifest = manifest_of(stages, model)
    manifest["metrics"] = {MARKUP: 1, "items": 2}
    record(manifest, MARKUP)["details"] = {MARKUP: [{MARKUP: MARKUP}], "file": "caf\udce9"}
    sweep = sweep_of(tmp_path, [manifest], [{MARKUP: MARKUP}], Objective(metric=MARKUP))
    for html in (render_report(manifest, MARKUP), render_summary(sweep)):
        page = show(html)
        assert page.locator("#mine, script").count() == 0
        assert MARKUP in page.inner_text("body")


@pytest.mark.slow
def test_two_thousand_layers_stay_readable(show):
    stages = {
        "init": {"rules": {"all": {"scheme": "orthogonal", "bias": 0}}},
        "verify": {"rules": {"odd": {"path": "1234", "max": 1e-9}}},
    }
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(2000)))
    html = render_report(manifest_of(stages, model), "")
    assert len(html.encode()) < 1_200_000
    page = show(html)
    assert page.evaluate("document.body.scrollHeight") < 3000
    boxes = (
        page.locator(".chart")
        .first.locator("text")
        .evaluate_all("texts => texts.map(text => text.getBoundingClientRect().toJSON())")
    )
    assert len(boxes) > 10
    assert not any(
        a["left"] < b["right"]
        and b["left"] < a["right"]
        and a["top"] < b["bottom"]
        and b["top"] < a["bottom"]
        for index, a in enumerate(boxes)
        for b in boxes[:index]
    )
    page.locator(".flag.error").first.click()
    assert page.locator("tr:target td").first.inner_text() == "1234"


@pytest.mark.slow
def test_the_summary_ranks_overlays_and_links(show, tmp_path):
    stds = [0.5, 0.2, 30, "lost"]
    manifests = [*(manifest_of(too_wide(std), seed=0) for std in stds[:3]), None]
    values = [{"std": str(std)} for std in stds]
    page = show(
        render_summary(sweep_of(tmp_path, manifests, values, Objective(metric="depth_ratio")))
    )
    assert page.inner_text("h1") == "Failed 2 of 4 jobs passed"
    assert "std=0.2" in page.inner_text("header")
    assert page.locator("#jobs .tag").all_inner_texts() == ["passed", "passed", "failed", "error"]
    curves = page.locator(".chart").first.locator(".curve")
    tops = [curve.bounding_box()["y"] for curve in curves.all()]
    assert (len(tops), min(tops)) == (3, tops[2])
    page.hover(".jobs .j1")
    opacities = curves.evaluate_all("all => all.map(curve => +getComputedStyle(curve).opacity)")
    assert opacities[0] < opacities[1] == 1
    page.click("#jobs .j2 a")
    assert page.inner_text("h1").startswith("Failed")
    assert page.url.endswith("report.html")


def test_a_sweeps_page_leads_with_the_metrics_that_the_terminal_shows(tmp_path):
    names = ["step_loss", "train_loss", "train_accuracy", "val_loss", "val_accuracy"]
    manifest = {**manifest_of({"verify": {}}), "metrics": dict.fromkeys(names, 1.0)}
    html = render_summary(sweep_of(tmp_path, [manifest], [{"seed": "0"}]))
    places = [html.index(f">{name}<") for name in ("val_accuracy", "first finding", "step_loss")]
    assert places == sorted(places)


def test_the_legend_tells_two_optimizers_apart():
    curves, manifest = Curves(), manifest_of({"verify": {}})
    for name in ("loss", "loss_1", "lr"):
        curves.add(name, 0, 1.0)
    plots = Fit({**manifest, "training": {"curves": curves.series()}}).plots
    titles = [[line.title for line in plot.lines] for plot in plots]
    assert titles == [["optimizer 0", "optimizer 1"], ["each step"]]


def test_a_large_sweep_stays_small(tmp_path):
    manifest = manifest_of({"verify": {}})
    record(manifest, "verify")["details"]["layers"] *= 60
    one = sweep_of(tmp_path, [manifest], [{"seed": "0"}]).jobs[0]
    jobs = [dataclasses.replace(one, number=index) for index in range(60)]
    html = render_summary(Sweep(tmp_path, ["seed"], jobs))
    assert html.count('class="curve') == 120
    assert len(html) < 200_000


@pytest.mark.slow
def test_a_histogram_shows_the_bulk_and_its_outlier(show):
    values = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    values[3, 7] = 25_000
    done = trainprep.prepare({"stages": {"verify": {"on_fail": "warn"}}}, nn.Identity(), values)
    figure = show(render_report(done.manifest, "")).locator(".histograms figure").first
    whole, bulk = (figure.locator(name).bounding_box()["width"] for name in (".ruler", ".whisker"))
    assert 0.15 < bulk / whole < 0.4
    assert "max 25,000" in figure.inner_text()
    assert figure.locator("path").evaluate("path => path.isPointInFill({x: 23.5, y: 19.5})")


@pytest.mark.slow
def test_a_run_of_the_release_still_shows(show, tmp_path):
    manifest = json.loads((ROOT / "tests/fixtures/format-1/run/manifest.json").read_text())
    manifest["stages"].append(record(manifest_of({"verify": {}}), "verify"))
    for layer in manifest["stages"][-1]["details"]["layers"]:
        del layer["percentiles"], layer["log_histogram"]
    page = show(render_report(manifest, ""))
    assert page.locator(".histograms figure").count() > 0 == page.locator("#steps").count()
    page = show(render_summary(sweep_of(tmp_path, [manifest], [{"seed": "0"}])))
    assert page.locator(".curve").count() > 0 == page.locator("#steps").count()


def fit_with(losses, metric="val_loss", layer="fc", status="passed"):
    curves, metrics = Curves(), Curves()
    for step, loss in enumerate(losses):
        curves.add("loss", step, loss)
        if step % 100 == 0:
            metrics.add(metric, step, loss)
            curves.add_ranges(step, {layer: [-abs(loss), abs(loss)], "zero": [0.0, 0.0]})
    guard = {**new_record("guard", "guard", "check"), "details": {"curves": curves.stored()}}
    training = {"steps": len(losses), "curves": {"metrics": metrics.series()}}
    return {**new_manifest("fit"), "status": status, "stages": [guard], "training": training}


def box_of(locator):
    return locator.evaluate("each => each.getBoundingClientRect().toJSON()")


@pytest.mark.slow
def test_a_guards_event_lies_over_its_spike(show, tmp_path):
    guard = {"every": 3, "on_fail": "skip"}
    result = Result(tmp_path, recipe("plain", guard, bad=[15], by=1000))
    page = show((result.directory / "report.html").read_text(encoding="utf-8"))
    titles = page.locator(".plot figcaption b").all_inner_texts()
    assert titles == ["Loss", "accuracy", "Gradient norm", "Learning rate", "Layers' ranges"]
    loss = page.locator(".plot").first
    flag, line = box_of(loss.locator(".flag")), box_of(loss.locator(".mean").first)
    middle = flag["x"] + flag["width"] / 2
    assert (middle - line["x"]) / line["width"] == pytest.approx(15 / 23, abs=0.01)
    assert "step 15: spike in 0, step dropped" in loss.locator(".flag").text_content()
    cell = box_of(page.locator(".map rect.up.s5").first)
    assert cell["x"] == pytest.approx(box_of(page.locator(".map .flag"))["x"] + 5, abs=2)
    assert page.locator(".ranges .warning code").inner_text() == "0"


@pytest.mark.slow
def test_a_fit_without_a_guard_shows_where_it_diverged(show, tmp_path):
    result = Result(tmp_path, recipe(bad=[15]))
    loss = show((result.directory / "report.html").read_text(encoding="utf-8")).locator(".plot")
    gap, flag, line = (box_of(loss.locator(n).first) for n in (".gap", ".error .flag", ".mean"))
    assert line["right"] < gap["x"] == pytest.approx(flag["x"], abs=3)


LOSSES = {
    "one step": [2.3],
    "only NaN": [math.nan] * 3,
    "zero": [0.0] * 200,
    "negative": [1 - step / 50 for step in range(300)],
    "nearly flat": [1000 + step / 1000 for step in range(300)],
    "long": [900.0 if step == 7777 else -1 - step / 1e4 for step in range(10_000)],
    "extreme": [5e-324, 1.7e308, -1.7e308, 0.0, math.inf] * 41,
    "huge": [1e300, 1.7e308] * 101,
    "tiny": [5e-324, 1e-320] * 101,
}


@pytest.mark.slow
@pytest.mark.parametrize("losses", LOSSES.values(), ids=LOSSES)
def test_any_losses_stay_on_their_plot_in_a_narrow_window(show, tmp_path, losses):
    manifest = fit_with(losses, MARKUP, MARKUP)
    sweep = sweep_of(tmp_path, [manifest], [{MARKUP: MARKUP}])
    for html in (render_report(manifest, ""), render_summary(sweep)):
        page = show(html)
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.locator("#mine, script").count() == 0 and len(html) < 100_000
        plot = page.locator(".plot").first
        frame, drawn = box_of(plot), box_of(plot.locator(".curve path").first)
        assert frame["top"] < drawn["top"] <= drawn["bottom"] < frame["bottom"]
        labels = plot.locator("text[text-anchor=end]")
        assert len(set(labels.all_text_contents())) == labels.count() > 0
        assert all(box_of(label)["left"] >= 0 for label in labels.all())


@pytest.mark.slow
def test_one_step_in_ten_thousand_shows_on_both_pages(show, tmp_path):
    manifest = fit_with(LOSSES["long"])
    sweep = sweep_of(tmp_path, [manifest], [{"seed": "0"}])
    for html in (render_report(manifest, ""), render_summary(sweep)):
        plot = show(html).locator(".plot").first
        spike, axis = box_of(plot.locator(".spikes")), box_of(plot.locator(".axis"))
        assert (spike["x"] - axis["x"]) / axis["width"] == pytest.approx(0.7777, abs=0.01)
        assert axis["y"] - spike["top"] > 140


@pytest.mark.slow
def test_thirty_fits_are_overlaid_and_one_that_explodes_flattens_none(show, tmp_path):
    manifests = [fit_with([2 - job * step / 3e4 for step in range(1000)]) for job in range(29)]
    manifests.append(fit_with([*(2.0**step for step in range(99)), math.nan], status="failed"))
    html = render_summary(sweep_of(tmp_path, manifests, [{"lr": str(job)} for job in range(30)]))
    assert len(html) < 150_000
    page = show(html)
    page.emulate_media(color_scheme="dark")
    plot = page.locator(".plot").first
    heights = [box_of(line)["height"] for line in plot.locator(".mean").all()]
    assert len(heights) == 30 and heights[:29] == sorted(heights[:29]) and heights[28] > 120
    assert plot.locator(".j29.broken .gap").count() == 1
    page.hover(".jobs .j1")
    opacities = plot.locator("g.curve").evaluate_all(
        "all => all.map(g => +getComputedStyle(g).opacity)"
    )
    assert opacities[0] < opacities[1] == 1


def test_a_resume_that_adds_a_guard_draws_one_curve():
    manifest, earlier = fit_with([1.0] * 4), Curves()
    record(manifest, "guard")["details"]["curves"]["loss"]["step"] = [2, 3, 4, 5]
    for step in range(2):
        earlier.add("loss", step, 2.0)
    manifest["training"]["curves"] |= earlier.series()
    assert [point.mean for point in series_of(manifest)[0].points] == [2, 2, 1, 1, 1, 1]


def test_a_job_that_only_learns_less_stays_on_the_plot():
    overlays = StepOverlays(3, None)
    for losses in ([0.5, 0.2], [1e-3, 1e-4], [1e-3, 2e-4]):
        overlays.add(fit_with(losses), "", "")
    plot = overlays.plots()[0]
    assert 0 < plot.y(0.5) < plot.y(0.2)

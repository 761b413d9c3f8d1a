"""What the figures of compare and plan show."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest

import mc2emu
from mc2emu.algorithms import BUILTIN
from mc2emu.cli.figures._comparison import draw_curves, draw_tradeoff
from mc2emu.cli.figures._steps import StepDrawing
from mc2emu.cli.figures._style import _COLOURS, colour_of, drawing, log_ticks, markers_of
from mc2emu.cli.figures._timeline import draw_timeline

from support import example


@pytest.fixture
def drawn(tmp_path):
    def draw(function, *arguments):
        with drawing(tmp_path / "figure.png") as figure:
            function(figure, *arguments)
        return figure

    return draw


def points(axes):
    return [line for line in axes.lines if line.get_gid() == "point"]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_every_row_is_a_point_of_its_formats_colour_and_none_is_hidden(drawn):
    rows = mc2emu.compare("all_reduce", ranks=2, error_rows=2)  # where most algorithms coincide
    [axes] = (figure := drawn(draw_tradeoff, rows)).axes
    markers = markers_of(row["algorithm"] for row in rows)
    looks = [(x.get_color(), x.get_marker(), x.get_mfc() != "white") for x in points(axes)]
    assert sorted(looks) == sorted(
        (colour_of(row["format"]), markers[row["algorithm"]], row["runs_on_device"]) for row in rows
    )
    places = [axes.transData.transform(x.get_xydata()[0]) for x in points(axes)]
    nearest = min(math.dist(*pair) for pair in itertools.combinations(places, 2))
    assert nearest > points(axes)[0].get_markersize() * figure.dpi / 72
    # Each row's true place has its marker, or the start of the line to it.
    starts = [line.get_xydata()[0] for line in axes.lines if line.get_zorder() > 2]
    for row in rows:
        place = row["predicted_time_us"], row["median_row_sqnr_db"]
        assert np.isclose(starts, place).all(axis=1).any()


@pytest.mark.parametrize(("draw", "arguments"), [(draw_tradeoff, ()), (draw_curves, ["m"])])
def test_no_name_sits_on_a_line(drawn, draw, arguments):
    schemes = {f"{x} on a mesh": {"format": x} for x in ("int8", "mxfp4")}
    rows = mc2emu.compare("all_reduce", m=[2048, 4096], schemes=schemes, error_rows=1)
    for axes in drawn(draw, rows, *arguments).axes:
        boxes = [text.get_window_extent() for text in axes.texts if text.get_text()]
        assert len(boxes) == 3
        for line in set(axes.lines) - set(points(axes)):
            path = line.get_transform().transform_path(line.get_path())
            assert not any(path.intersects_bbox(box, filled=False) for box in boxes)


def test_a_colour_depends_on_the_formats_name_alone():
    assert len(set(_COLOURS.values())) == len(_COLOURS)
    assert (colour_of("int8"), colour_of("sign")) == ("#0072b2", "#20b6a7")
    assert len({colour_of(f"uint{bits}_fp16_g32") for bits in range(2, 9)}) == 7
    assert markers_of(["own", "oneshot"])["oneshot"] == markers_of(BUILTIN)["oneshot"]


def test_an_exact_result_is_drawn_above_the_others(drawn):
    rows = mc2emu.compare("all_gather", formats=["bf16", "int8"], algorithms="auto", error_rows=1)
    [axes] = drawn(draw_tradeoff, rows).axes
    highest = max(points(axes), key=lambda x: x.get_ydata()[0])
    top = axes.get_yticklabels()[-1]
    assert (highest.get_color(), top.get_text()) == (colour_of("bfloat16"), "exact")
    assert highest.get_ydata()[0] == pytest.approx(top.get_position()[1])


@pytest.mark.parametrize("over", ["m", "ranks"])
def test_curves_hold_the_rows(drawn, over):
    schemes = {"ring": {"algorithm": "doublering", "format": "int8"}}
    rows = mc2emu.compare("all_reduce", m=[8, 512], ranks=[2, 4], schemes=schemes, error_rows=1)
    figure = drawn(draw_curves, rows, over)
    keys = "predicted_time_us", "speedup", "median_row_sqnr_db"
    other, values = ("ranks", [2, 4]) if over == "m" else ("m", [8, 512])
    for axes, (value, key) in zip(figure.axes, itertools.product(values, keys), strict=True):
        curve = next(line for line in axes.lines if line.get_color() == colour_of("int8"))
        own = [row for row in rows if (row["scheme"], row[other]) == ("ring", value)]
        assert curve.get_xydata().tolist() == [[row[over], row[key]] for row in own]
        assert "ring" in [text.get_text() for text in axes.texts]


@pytest.mark.parametrize("limits", [(101, 103), (0.5, 1.9), (340, 4000), (0.01, 1e9)])
def test_ticks_are_plain_numbers_that_do_not_touch(drawn, limits):
    def draw(figure):
        figure.set_size_inches(3, 2)
        log_ticks(figure.add_subplot(xscale="log", xlim=limits).xaxis)

    labels = drawn(draw).axes[0].get_xticklabels()
    assert len(labels) >= 2
    for label in labels:
        assert float(label.get_text().replace(",", "")) == pytest.approx(label.get_position()[0])
    for left, right in itertools.pairwise(labels):
        assert left.get_window_extent().x1 < right.get_window_extent().x0


def test_a_timeline_has_the_total_and_its_uncertainty(drawn):
    call = {"shape": (4096, 4096), "ranks": 4}
    known = mc2emu.predict_collective("all_reduce", **call, format="float32")
    figure = drawn(draw_timeline, known)
    assert legend(figure)[0] == f"total: {known.time_us:,.1f} µs"
    bands = [band.get_width() / 2 / known.time_us for band in figure.axes[0].patches]
    assert bands == pytest.approx([known.typical_error, known.p90_error])

    figure = drawn(draw_timeline, mc2emu.predict_collective("all_reduce", **call, format="int8"))
    assert ("uncalibrated" in legend(figure)[0], len(figure.axes[0].patches)) == (True, 0)


def test_the_steps_are_those_of_the_schedule():
    steps = StepDrawing(example("ring"), "all_reduce", 3).steps
    assert [(list(step.sends), bool(step.sums)) for step in steps] == [
        ([(0, 1), (1, 2), (2, 0)], adds) for adds in (True, True, False, False)
    ]


def test_of_many_steps_and_ranks_some_are_drawn():
    steps = StepDrawing(example("ring"), "reduce_scatter", 128).steps
    assert [step.number for step in steps] == [*range(1, 9), *range(120, 128)]
    assert list(steps[0].sends) == [(rank, rank + 1) for rank in range(0, 128, 2)]


@pytest.mark.parametrize(
    "line", ["plan all_gather --ranks 5", "compare all_gather --error-rows 1 --formats int8"]
)
def test_a_pdf_embeds_truetype_fonts_and_is_reproducible(cli, line):
    assert [cli(f"{line} --plot {name}.pdf")[0] for name in "ab"] == [0, 0]
    data = Path("a.pdf").read_bytes()
    assert (b"/FontFile2" in data, b"/Type3" in data) == (True, False)
    assert data == Path("b.pdf").read_bytes()

import itertools

import pytest
import torch

from samegrad.kernels.pipeline.schedules import Action
from samegrad.plots.batches import plot_event_order, plot_scores, plot_seeds, plot_token_weights
from samegrad.plots.schedule import actions_in_order, bubble, logical_time, plot_schedule


def test_the_scores_have_a_tick_for_each_positive_and_dark_squares_for_each_rank():
    [axes] = plot_scores(ranks=3, pairs_per_rank=2).axes
    assert [text.get_position() for text in axes.texts] == [(index, index) for index in range(6)]
    assert sum(box.get_alpha() > 0.5 for box in axes.patches) == 3 * 2 * 2


def test_padding_gets_no_weight_written_on_it():
    [axes] = plot_token_weights([torch.tensor([[0.5, 0.5]]), torch.tensor([[2.0, 0.0]])]).axes
    assert [text.get_text() for text in axes.texts] == ["0.50", "0.50", "2.00"]


def test_a_step_with_more_events_is_drawn_longer_whatever_its_times():
    figure = plot_event_order({"long": [(3, "b"), (1, "a"), (2, "a")], "short": [(0, "a"), (99, "b")]})
    long, short = figure.axes[0].collections
    assert len(long.get_paths()) == 3 and len(short.get_paths()) == 2
    assert long.get_facecolor()[1:].tolist() == short.get_facecolor().tolist()


def test_the_thick_curve_is_the_mean_of_the_seeds():
    [axes] = plot_seeds({"run": [{0: 1, 5: 2}, {0: 3, 5: 6}]}, "quality").axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 2], [3, 6], [2, 4]]


@pytest.mark.parametrize(("ranks", "count"), [(1, 2), (2, 3), (4, 8)])
def test_logs_of_gpipe_give_its_bubble(ranks, count):
    actions = actions_in_order([["forward"] * count + ["backward"] * count] * ranks)
    assert bubble(actions) == pytest.approx((ranks - 1) / (count + ranks - 1))


def one_rank_with_split_backwards(stages, count):
    order = [("forward", stage) for stage in range(stages)]
    order += [(kind, stage) for stage in reversed(range(stages)) for kind in ("input backward", "weight backward")]
    return [Action(kind, 0, stage, microbatch, 0, 0) for microbatch in range(count) for kind, stage in order]


def test_the_first_stages_backward_is_whole():
    timed = logical_time(one_rank_with_split_backwards(stages=2, count=1))
    backwards = [(action.stage, action.kind, action.end - action.start) for action in timed[2:]]
    assert backwards == [(1, "input backward", 1), (1, "weight backward", 1), (0, "backward", 2)]


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_cutting_a_ranks_layers_into_more_stages_changes_neither_time_nor_memory(stages):
    lanes, memory = plot_schedule(one_rank_with_split_backwards(stages, count=2)).axes
    assert lanes.get_xlim() == (0, 6) and max(memory.lines[0].get_ydata()) == 1


def test_numbers_of_two_digits_do_not_run_together():
    figure = plot_schedule(one_rank_with_split_backwards(stages=1, count=12), until=76)
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts]
    assert len(boxes) == 12 * 2 and all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))


def test_with_several_stages_a_rank_only_the_first_microbatch_is_numbered():
    lanes, _ = plot_schedule(one_rank_with_split_backwards(stages=2, count=3)).axes
    assert [text.get_text() for text in lanes.texts] == ["0"] * 5


@pytest.mark.parametrize("stages", [1, 2])
def test_the_legend_explains_pale_boxes_where_there_are_any(stages):
    assert ("later stage" in plot_schedule(one_rank_with_split_backwards(stages, count=1)).describe()) == (stages > 1)

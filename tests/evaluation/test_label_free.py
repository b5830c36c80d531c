import numpy as np
import pytest

from shiftdet.data.dataset import Objects
from shiftdet.evaluation.label_free import target_score
from shiftdet.evaluation.predictions import Prediction

CLASSES = ("car", "bus")
BOXES = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 60, 20]], np.float32)
LABELS = np.array([0, 0, 1])
TRUTH = Objects(BOXES, LABELS, np.zeros(3, bool), np.array([100.0, 100, 400]))


def found(rows, shift=0):
    return [Prediction(BOXES[rows] + shift, 0.9 - 0.1 * np.array(rows), LABELS[rows])]


def scored(restyled, plain, mirrored, frequencies=(2, 1)):
    result = target_score([TRUTH], restyled, plain, mirrored, CLASSES, np.array(frequencies))
    return result.score, result.restyled, result.agreement


ALL = found([0, 1, 2])


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        ((ALL, ALL, ALL), (100, 100, 100)),
        ((ALL, found([]), found([])), (0, 100, 0)),  # it detects nothing on the target
        ((ALL, found([0, 1]), found([0, 1])), (50, 100, 50)),  # it has lost a class there
        (
            (ALL, found([0, 2]), found([0, 2])),
            ((5000**0.5 + 100) / 2, 100, 75),
        ),  # steady, but half the cars
        ((ALL, ALL, found([0, 1, 2], shift=15)), (0, 100, 0)),  # the views disagree
        ((found([0, 1, 2], shift=15), ALL, ALL), (0, 0, 100)),  # steady, but wrong
    ],
)
def test_hand_computed_scores(views, expected):
    assert scored(*views) == pytest.approx(expected)


def test_confidence_alone_earns_nothing():
    timid = [Prediction(BOXES, ALL[0].scores / 100, LABELS)]
    assert scored(timid, timid, timid) == scored(ALL, ALL, ALL)


def test_a_class_too_rare_for_the_target_earns_nothing_by_steady_false_alarms():
    cars, rare_buses = found([0, 1]), (2, 0.1)
    assert scored(ALL, cars, cars, rare_buses) == scored(ALL, ALL, ALL, rare_buses) == (100,) * 3
    assert scored(cars, ALL, ALL, rare_buses)[0] == 50  # but it must be found on the source
    assert scored(ALL, found([]), found([]), (0.2, 0.1))[0] == 0

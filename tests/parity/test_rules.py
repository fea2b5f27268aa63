import numpy as np
import pytest

from tests.parity.test_match import MARGINS, boxes
from trtyolo import TrtyoloError
from trtyolo.model.thresholds import Thresholds
from trtyolo.parity.match import compare
from trtyolo.parity.rules import LIMITS, broken_classes, checks, least_share, limits_for


def test_the_bound_on_independent_boxes_is_wilsons():
    hits = np.arange(100) < 20
    bound = least_share(hits, np.zeros(100, int))
    # Wilson's bound is the share from which the sample lies that many standard errors away.
    assert (0.2 - bound) / np.sqrt(bound * (1 - bound) / 100) == pytest.approx(3)


def test_faults_in_one_image_are_weaker_evidence_than_faults_all_over():
    hits = np.arange(400) < 40
    assert least_share(hits, np.arange(400) // 40) < 0.02 < 0.06 < least_share(hits, np.arange(400) % 40)


@pytest.mark.parametrize(
    ("images", "true_share", "fewest", "most"), [(40, 0.04, 0, 4), (40, 0.25, 485, 500), (1000, 0.07, 485, 500)]
)
def test_chance_is_allowed_for_and_more_images_allow_less(images, true_share, fewest, most):
    random, failed = np.random.default_rng(0), 0
    for _ in range(500):
        image = np.repeat(np.arange(images), random.geometric(0.2, images))
        difficulty = random.beta(10 * true_share, 10 * (1 - true_share), images)
        failed += least_share(random.random(len(image)) < difficulty[image], image) > 0.04
    assert fewest <= failed <= most


def test_a_rare_class_that_is_lost_whole_is_named():
    common = [(110 * place, 0.9, 0) for place in range(60)]
    stock = boxes(*common, (9000, 0.8, 7))
    comparisons = [compare(stock, stock[:-1], Thresholds(), MARGINS, None)] * 15
    assert all(check.passed for check in checks(comparisons, LIMITS["int8"]))
    assert broken_classes(comparisons, LIMITS["int8"]) == [7]


def test_the_coarser_of_the_two_models_sets_the_limits():
    assert limits_for(["fp16", "fp32"], {}) == LIMITS["fp16"]
    assert limits_for(["fp32", "int8"], {"faults": 0.5}).faults == 0.5


@pytest.mark.parametrize("given", [{"fault": 0.1}, {"faults": 5}, {"box_bias": -1}, {"score_drift": float("nan")}])
def test_a_bad_limit_is_named(given):
    with pytest.raises(TrtyoloError, match=next(iter(given))):
        limits_for(["fp32"], given)

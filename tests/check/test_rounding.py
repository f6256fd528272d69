"""Under bfloat16 a small fault is found, and rounding is no fault."""

import pytest
from synthetic import draw, verdict, write
from verdicts import assert_verdict, check

from samegrad.check.client import Client
from samegrad.check.diagnosis.noise import Noise
from samegrad.check.records import SINGLE
from samegrad.check.store import Store


@pytest.mark.slow
def test_a_mean_of_means_of_one_percent_is_found_under_autocast():
    report = check("precision.py mean_of_means")
    assert_verdict(report, 1, "compared in float32 too", "A mean of means")
    assert report.runs[0].reports["at optimizer.step()"].max_error < 0.02


@pytest.mark.slow
def test_a_difference_that_only_bfloat16_has_is_a_finding():
    assert_verdict(check("precision.py cast offset"), 1, "In float32 the runs agree")


@pytest.mark.slow
def test_the_noise_is_measured_where_float32_cannot_be_had():
    assert_verdict(check("precision.py created"), 0, "7 parameters", "how far rounding in bfloat16 moves each gradient")
    assert_verdict(check("precision.py created mean_of_means very_uneven"), 1, "A mean of means")


@pytest.mark.slow
def test_a_script_that_refuses_float32_is_asked_once_and_stays_on_its_path_for_gpus(monkeypatch):
    jobs, send = [], Client.send
    monkeypatch.setattr(Client, "send", lambda client, job: jobs.append(job) or send(client, job))
    assert_verdict(check("precision.py cast asserts", device="cpu"), 0, "how far rounding in bfloat16 moves")
    assert sum("widen" in job.settings for job in jobs) == 1 and all(job.claimed_gpus for job in jobs)


def test_each_parameter_is_held_to_its_own_noise(tmp_path):
    right = draw(0)

    def noisy(body=0.0, head=0.0, seed=50):
        return {
            name: right[name] + size * draw(seed)[name] for name, size in dict(body=body, head=head, scale=1e-7).items()
        }

    def store_with(name, gradient):
        (tmp_path / name).mkdir()
        write(store := Store(tmp_path / name), SINGLE, gradient)
        return store

    def run_with(noise, **errors):
        return verdict(store, noisy(**errors, seed=51), noise)

    store, noise = store_with("first", right), Noise()
    noise.add_sample(store, store_with("again", noisy(body=1e-6, head=2e-3)))
    assert run_with(noise, head=2e-3).ok and not run_with(None, head=2e-3).ok
    assert [each.parameters for each in run_with(noise, body=2e-3, head=2e-3).findings] == [["body"]]
    noise.add_sample(store, store_with("swamped", noisy(head=1.0)))
    run = run_with(noise, head=1.0)
    assert run.ok and run.unchecked == ["head"] and "error < 0.0003" in run.headline

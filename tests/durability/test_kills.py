import pytest

from tests.durability.crashes import Trial, clean_trial
from tests.durability.soak import soak
from tests.support.postgres import postgres, postgres_url  # noqa: F401

SHARES = 4


@pytest.mark.timeout(600)
@pytest.mark.parametrize("share", range(SHARES))
def test_a_kill_at_every_journal_boundary_gives_the_clean_results(lab, tmp_path, share):
    clean = clean_trial(lab, tmp_path)
    boundaries = range(share, clean.outcome()["boundaries"], SHARES)
    assert len(boundaries) > 15
    for boundary in boundaries:
        trial = Trial(lab, f"kill{boundary}", tmp_path)
        assert trial.attempt(boundary=boundary)
        trial.finish_and_audit(clean)


@pytest.mark.timeout(600)
def test_a_short_soak_of_random_kills(lab, tmp_path):
    assert soak(lab, tmp_path, kills=10, seed=1)["kills"] == 10


@pytest.mark.timeout(600)
def test_a_short_soak_on_postgresql(lab, tmp_path, postgres_url):  # noqa: F811
    assert soak(lab, tmp_path, kills=10, seed=1, store=postgres_url)["kills"] == 10

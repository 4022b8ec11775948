import pytest

from tests.durability.crashes import Trial, clean_trial
from tests.durability.generated_flows import COMMIT_PAUSE, FlowTrial
from tests.durability.soak import flows, queues, soak

SHARES = 4


@pytest.fixture
def store(where):
    """On SQLite each trial has a file of its own, so that kills also hit a store that is being created."""
    return where if "://" in where else None


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("share", range(SHARES))
def test_a_kill_at_every_journal_boundary_gives_the_clean_results(lab, tmp_path, store, share):
    clean = clean_trial(lab, tmp_path)
    boundaries = range(share, clean.outcome()["boundaries"], SHARES)
    assert len(boundaries) > 15
    for boundary in boundaries:
        trial = Trial(lab, f"kill{boundary}", tmp_path, store)
        assert trial.attempt(boundary=boundary)
        trial.finish_and_audit(clean)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_flow_survives_a_commit_and_a_kill_at_every_boundary(lab, tmp_path):
    program = ["sequence", ["refused"], ["step"]]
    clean = FlowTrial(lab, "clean", tmp_path, seed=program)
    assert not clean.attempt()
    for boundary in range(clean.outcome()["boundaries"]):
        trial = FlowTrial(lab, f"kill{boundary}", tmp_path, seed=program)
        assert trial.attempt(boundary=boundary, pause=COMMIT_PAUSE)
        trial.finish_and_audit(clean)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("work", [queues, flows])
def test_a_short_soak_of_random_kills(lab, tmp_path, store, work):
    assert soak(lab, tmp_path, kills=10, seed=1, store=store, work=work)["kills"] == 10

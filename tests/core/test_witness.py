"""The witness never says more than it has seen, and says that on time."""

from hypothesis import given
from hypothesis import strategies as st

from leaderlib.contract import Silence, Survey
from leaderlib.core.session.witness import Witness

TTLS = (1, 3, 10)
steps = st.lists(st.tuples(st.integers(0, 4), st.sampled_from(["renew", "survey", "survey", "lose"])), max_size=60)


@given(steps)
def test_evidence_is_true_and_is_the_best_that_the_sightings_allow(steps):
    witness, moment = Witness(), 100
    generation, began, drawn, seen = 0, moment, [moment], []
    for pause, step in steps:
        moment += pause
        if step == "renew":
            drawn.append(moment)
        elif step == "lose":  # the counter starts again
            generation, began, drawn, seen = generation + 1, moment, [moment], []
        else:
            witness.saw([Survey(str(generation), 0, len(drawn) - 1, TTLS)], moment)
            seen.append((moment, len(drawn) - 1))
        evidence = witness.evidence(moment).get(str(generation))
        assert bool(evidence) == bool(seen)
        if evidence:
            assert moment - seen[0][0] == evidence.age <= moment - began
            for ttl in TTLS:
                assert evidence.expired.get(ttl) == max((n for at, n in seen if at <= moment - ttl), default=None)
                assert ttl not in evidence.expired or drawn[evidence.expired[ttl]] <= moment - ttl


def test_an_age_that_others_witnessed_counts():
    witness = Witness()
    witness.saw([Survey("a", 7, 1, [])], 100)
    assert witness.evidence(102)["a"].age == 9


def test_memory_is_bounded_by_the_longest_ttl():
    witness = Witness()
    for moment in range(10_000):
        witness.saw([Survey(str(moment // 1000), 0, moment, TTLS)], moment)
    (generation,) = witness._generations.values()
    assert len(generation._sightings) == max(TTLS) + 1


def test_a_silence_that_others_witnessed_counts():
    witness = Witness()
    witness.saw([Survey("a", 0, 50, [10], Silence(7, 8))], 100)
    assert witness.evidence(101)["a"][1:] == ({}, (7, 9))
    assert witness.evidence(102)["a"].expired == {10: 7}
    assert witness.evidence(110)["a"].expired == {10: 50}

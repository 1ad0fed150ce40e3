from collections import Counter

from raysponse.core.job import Job, Medium
from raysponse.deployments.affinity import Affinity

IDLE = dict.fromkeys("abcd", 0)
SYSTEM = list(range(500))


def send(affinity, prompt, loads=IDLE, **fields):
    job = Job(prompt, 1, **fields)
    affinity.remember(job, chosen := affinity.rank(job, loads)[0])
    return chosen


def test_a_conversation_stays_where_it_spilled_to():
    affinity, first = Affinity(), SYSTEM + [1] * 100
    home = send(affinity, first)
    other = send(affinity, SYSTEM + [2] * 100, IDLE | {home: 9})
    assert other != home
    assert [send(affinity, SYSTEM + [turn] * 100 + [3] * 100) for turn in (1, 2)] == [home, other]


def test_keys_spread_over_replicas_and_every_ingress_agrees():
    chosen = [[send(Affinity(), SYSTEM, cache_key=str(key)) for key in range(200)] for _ in range(2)]
    assert chosen[0] == chosen[1] and min(Counter(chosen[0]).values()) > 30


def test_a_short_prompt_goes_to_the_least_busy():
    assert send(Affinity(), [1, 2], {"a": 2, "b": 1, "c": 2}) == "b"


def test_images_spread_over_replicas_and_a_second_question_follows_its_image():
    affinity, images = Affinity(), [(Medium("image", bytes([number]), 1),) for number in range(40)]
    first, second = ([send(affinity, [1, 2, question], media=media) for media in images] for question in (3, 4))
    assert first == second and set(first) == set(IDLE)

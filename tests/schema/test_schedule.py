import pytest

from autopart.schema.schedule import Action, check

FIRST = (
    "F0.0 send0>1.0 F0.1 send0>1.1 recv1>0.0 recv1>0.1 wait0>1.0 wait0>1.1 wait1>0.0 B0.0 "
    "wait1>0.1 B0.1"
)
SECOND = (
    "recv0>1.0 wait0>1.0 F1.0 B1.0 send1>0.0 recv0>1.1 wait0>1.1 F1.1 B1.1 send1>0.1 "
    "wait1>0.0 wait1>0.1"
)


def checked(first, second):
    actions = [[Action.parse(token) for token in line.split()] for line in (first, second)]
    check(actions, [0, 1], [(0, 1), (1, 0)], 2)
    return [" ".join(map(str, own)) for own in actions]


def test_a_sound_schedule_passes_and_reads_back():
    assert checked(FIRST, SECOND) == [FIRST, SECOND]


def test_neighbours_that_both_wait_on_a_send_deadlock():
    first = FIRST.replace(
        "recv1>0.0 recv1>0.1 wait0>1.0 wait0>1.1", "wait0>1.0 wait0>1.1 recv1>0.0 recv1>0.1"
    )
    second = SECOND.replace(" wait1>0.0", "").replace("send1>0.0", "send1>0.0 wait1>0.0")
    with pytest.raises(
        ValueError, match=r"deadlocks, with device 0 at wait0>1\.1 and device 1 at wait1>0\.0"
    ):
        checked(first, second)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("recv1>0.0 recv1>0.1", "recv1>0.1 recv1>0.0", "another order"),
        ("wait1>0.0 B0.0", "B0.0 wait1>0.0", "cannot do B0.0"),
        ("F0.0 send0>1.0", "send0>1.0 F0.0", "cannot do send"),
        (" wait0>1.1", "", "unfinished"),
        ("B0.1", "I0.1", "does FI on microbatch 1"),
        ("B0.1", "B0.1 F7.0", "cannot do F7.0"),
        ("B0.1", "B0.1 X", "not an action"),
    ],
)
def test_faults_are_named(old, new, message):
    with pytest.raises(ValueError, match=message):
        checked(FIRST.replace(old, new), SECOND)

import pytest

from autopart.ir.schedule import Action, PostOrderError, check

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
    second = SECOND.replace("send1>0.0 recv0>1.1", "recv0>1.1 send1>0.0")
    assert checked(FIRST, second) == [FIRST, second]


def test_neighbours_that_send_to_each_other_before_they_receive_have_no_global_order():
    with pytest.raises(PostOrderError, match=r"device 0 at send0>1\.1 and device 1 at send1>0\.0"):
        checked(FIRST, SECOND)


def test_a_cycle_of_posts_is_found_though_each_pair_agrees():
    lines = (
        "F0.0 send0>2.0 send0>1.0 wait0>1.0 wait0>2.0",
        "recv0>1.0 wait0>1.0 F1.0 send1>2.0 wait1>2.0",
        "recv1>2.0 recv0>2.0 wait0>2.0 wait1>2.0 F2.0",
    )
    actions = [[Action.parse(token) for token in line.split()] for line in lines]
    with pytest.raises(PostOrderError, match="device 2 at recv1>2"):
        check(actions, [0, 1, 2], [(0, 1), (0, 2), (1, 2)], 1, backward=False)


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

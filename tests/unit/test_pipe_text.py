from nbdist.world.launch.pipe_text import PipeText

GLOO = [
    "[Gloo] Rank ",
    "1",
    " is connected to ",
    "1",
    " peer ranks. ",
    "Expected number of connected peer ranks is : 1",
]


def taken(pieces):
    text = PipeText()
    return [text.take(piece.encode()) for piece in pieces]


def test_gloos_greeting_is_dropped_however_it_is_split():
    for split in range(1, len(GLOO) + 1):
        assert taken(["before\n" + "".join(GLOO[:split]), "".join(GLOO[split:]) + "\nafter"]) == ["before\n", "after"]
    assert "".join(taken([*GLOO, "\n"])) == ""


def test_a_line_that_only_begins_like_it_is_kept():
    assert "".join(taken(["[Gloo] Rank ", "1 failed\n"])) == "[Gloo] Rank 1 failed\n"
    assert "".join(taken(["[Gloo] Rank 1", ""])) == "[Gloo] Rank 1"

"""The stop matcher against plain definitions, on seeded random texts."""

import random

from router.text.stops import StopMatcher


def until_first_stop(text, stops):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, found))]
    return None


def test_a_text_ends_at_its_first_stop_however_it_is_split():
    rng, stopped = random.Random(3), 0

    def word(shortest, longest):
        return "".join(rng.choices("abc", k=rng.randint(shortest, longest)))

    for _ in range(5000):
        stops = [word(1, 6) for _ in range(rng.randint(1, 3))]
        matcher, text, sent = StopMatcher(stops), "", ""
        for _ in range(8):
            piece = word(0, 4)
            text, sent = text + piece, sent + matcher.push(piece)
            expected = until_first_stop(text, stops)
            assert bool(matcher.matched) == (expected is not None)
            if matcher.matched:
                assert sent == expected
                stopped += 1
                break
            # Exactly what could still become a stop string is held back.
            ends = (text[at:] for at in range(len(text) + 1))
            held = next(end for end in ends if any(stop.startswith(end) for stop in stops))
            assert (sent + held, matcher.held) == (text, held)
    assert 1000 < stopped < 4500


def expected_text(pieces, stops, min_tokens):
    """By trying every place, after each token. Capitals are skipped."""
    for count in range(min_tokens + 1, len(pieces) + 1):
        cuts = []
        for view in "".join, lambda some: "".join(filter(str.islower, some)):
            text, old = view(pieces[:count]), len(view(pieces[: count - 1]))
            for end in range(old + 1, len(text) + 1):
                if ended := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                    cuts.append("".join(filter(str.islower, text[: end - max(ended)])))
                    break
        if cuts:
            return min(cuts, key=len)
    return None


def test_the_first_stop_is_found_among_skipped_tokens_and_after_min_tokens():
    rng, stopped = random.Random(7), 0

    def word(letters, longest):
        return "".join(rng.choices(letters, k=rng.randint(1, longest)))

    for _ in range(5000):
        stops, least = [word("aabbXY", 4) for _ in range(rng.randint(1, 3))], rng.randrange(4)
        pieces = [word(rng.choice(["ab", "ab", "XY"]), 2) for _ in range(8)]
        matcher, sent = StopMatcher(stops), ""
        for count, piece in enumerate(pieces, 1):
            parts = (piece, "") if piece.islower() else ("", piece)
            sent += matcher.push(*parts, may_stop=count > least)
            if matcher.matched:
                break
        expected = expected_text(pieces, stops, least)
        assert bool(matcher.matched) == (expected is not None), (stops, pieces, least)
        whole = "".join(filter(str.islower, pieces))
        assert sent + matcher.held == (whole if expected is None else expected), (stops, pieces)
        stopped += bool(matcher.matched)
    assert 1000 < stopped < 4500

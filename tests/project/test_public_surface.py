from pathlib import Path

from tests.project.surface import surface


def test_the_public_surface_is_the_pinned_one():
    """A line that was released may gain optional parameters, and may never go. A new line is a promise for good."""
    pinned, present = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines()), set(surface())
    assert sorted(pinned - present) == []
    assert sorted(present - pinned) == []

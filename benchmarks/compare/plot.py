"""A bar for each contestant's wall time, as an SVG."""

from __future__ import annotations

from report import Cell

WIDTH, LABELS, BARS, ROW, TOP = 760, 200, 430, 28, 48


def plot(cells: list[Cell]) -> str:
    seconds = {cell.entrant: cell.timed_out or cell.median("wall") for cell in cells if not cell.void}
    late = {cell.entrant for cell in cells if cell.timed_out}
    longest = max(seconds.values(), default=1)
    height = TOP + ROW * len(seconds) + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="14" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="16" y="28" font-weight="bold">1,000 two-agent chats of 4 calls at 200 ms: wall time</text>',
    ]
    for row, name in enumerate(sorted(seconds, key=seconds.__getitem__)):
        y, length = TOP + ROW * row, BARS * seconds[name] / longest
        colour = "#0969da" if name == "agentflow" else "#d8dee4" if name in late else "#8c959f"
        label = f"timed out at {seconds[name]:g} s" if name in late else f"{seconds[name]:.1f} s"
        parts += [
            f'<text x="{LABELS - 10}" y="{y + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{length:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{LABELS + length + 8:.1f}" y="{y + 15}">{label}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])

"""Drain rates as a bar chart, in colours that read on light and dark pages alike."""

from benchmarks.report import DATABASES, Results, show

TITLE = "Empty jobs run per second by one worker"
WIDTH, LEFT, LONGEST, ROW = 720, 180, 470, 22
TEXT, OURS, THEIRS = "#768390", "#2f9e6e", "#9aa4af"


def svg(results: Results) -> str:
    groups = {db: row for db in DATABASES if (row := results.get((db, "drain", "jobs/s")))}
    scale = LONGEST / max(rate for row in groups.values() for rate in row.values())
    y = ROW
    shapes = [f'<text x="8" y="{y}" font-size="15" font-weight="bold">{TITLE}</text>']
    for db, row in groups.items():
        y += ROW + 10
        shapes.append(f'<text x="8" y="{y}" font-weight="bold">{DATABASES[db]}</text>')
        for name in sorted(row, key=row.__getitem__, reverse=True):
            y += ROW
            width = max(1, round(row[name] * scale))
            colour = OURS if name.startswith("moul") else THEIRS
            shapes += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{LEFT}" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>',
                f'<text x="{LEFT + width + 6}" y="{y}">{show(row[name])}</text>',
            ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 12}" width="{WIDTH}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="13" fill="{TEXT}">'
    )
    return "\n".join([opening, f"<title>{TITLE}</title>", *shapes, "</svg>\n"])

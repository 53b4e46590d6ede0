"""Draws docs/h3-block.svg from the table of one H3 block in docs/speed.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LONGEST_BAR, BAR_STEP = 370, 32


def chart(page: str) -> str:
    table = page[page.index("| block | 37,810 rows |") :].partition("\n\n")[0]
    rows = re.findall(r"^\| (.+?) \| ([\d.]+) ms \|", table, re.MULTILINE)
    stock, height = float(rows[0][1]), 58 + BAR_STEP * len(rows)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" viewBox="0 0 680 {height}"'
        ' font-family="sans-serif" font-size="14" fill="#222">',
        f'  <rect width="680" height="{height}" fill="#fff"/>',
        '  <text x="12" y="26" font-weight="bold">One H3 block at 37,810 rows on an H100, synthetic weights</text>',
    ]
    for index, (cell, ms) in enumerate(rows):
        name = cell.replace("`", "").removesuffix(" (the default)")
        top, width = 46 + BAR_STEP * index, round(LONGEST_BAR * float(ms) / stock)
        colour = "#2a6fb0" if name.startswith("w4") else "#a0a6ad"
        ratio = f", {stock / float(ms):.2f}x" if index else ""
        lines += [
            f'  <text x="200" y="{top + 16}" text-anchor="end">{name}</text>',
            f'  <rect x="210" y="{top}" width="{width}" height="22" fill="{colour}"/>',
            f'  <text x="{216 + width}" y="{top + 16}">{ms} ms{ratio}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "h3-block.svg").write_text(chart((DOCS / "speed.md").read_text("utf-8")), "utf-8")

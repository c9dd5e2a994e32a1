"""Fail on each link to a page that isn't there."""

import re
import sys
from pathlib import Path

broken = [
    f"{page}: no page {link}"
    for page in sorted(Path("docs").glob("*.md"))
    for link in re.findall(r"\]\((.*?)\)", page.read_text())
    if not (page.parent / link).exists()
]
print("\n".join(broken) or "The build passes.")
sys.exit(bool(broken))

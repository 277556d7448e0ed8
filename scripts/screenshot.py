"""Makes the README's picture of the HTML report, docs/images/report.png. Needs the test extra and Chromium."""

import sys
import tempfile
from pathlib import Path

import ipusim

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from browser import chromium, opened  # noqa: E402


def main() -> None:
    picture = ROOT / "docs" / "images" / "report.png"
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        report = Path(scratch, "report.html")
        ipusim.compile("resnet50", dims={"batch": 64}, memory_proportion=0.3, host_io=False).profile().save_html(report)
        with opened(browser, report, width=1280) as page:
            page.wait_for_selector("body[data-proportion]")
            last_row = page.locator("#ops tbody tr").nth(3).bounding_box()
            assert last_row
            clip = {"x": 0, "y": 0, "width": 1280, "height": last_row["y"] + last_row["height"]}
            page.screenshot(path=picture, full_page=True, clip=clip)
    print(f"wrote {picture}")


if __name__ == "__main__":
    main()

"""A report's size, and how long headless Chromium takes to open it and to show a correction.

python benchmarks/report_speed.py report.html
"""

import argparse
import os
import shutil
import statistics
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

# From the change of a concept until the next frame has been drawn, beside a frame with no change.
WAIT_FOR_FRAME = """async (select, isChanged) => {
  await new Promise(requestAnimationFrame);
  await new Promise(setTimeout);
  const started = performance.now();
  if (isChanged) {
    select.selectedIndex = 1;
    select.dispatchEvent(new Event("change"));
  }
  await new Promise(requestAnimationFrame);
  await new Promise(setTimeout);
  return performance.now() - started;
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", type=Path)
    path = parser.parse_args().report.resolve()
    times: dict[bool, list[float]] = {False: [], True: []}
    with sync_playwright() as driver:
        program = os.environ.get("XBOTTLENECK_BROWSER") or shutil.which("chromium")
        page = driver.chromium.launch(executable_path=program).new_page()
        started = time.perf_counter()
        page.goto(f"{path.as_uri()}#gallery")
        count, seconds = page.locator("#tiles li").count(), time.perf_counter() - started
        for index in range(count):
            page.goto(f"{path.as_uri()}#image-{index}")
            for is_changed, own in times.items():
                own.append(page.locator("#concept-0").evaluate(WAIT_FOR_FRAME, is_changed))
    print(f"{count} images, {path.stat().st_size / 1e6:.1f} MB, open in {seconds:.1f} s")
    for name, own in zip(("An idle frame", "A correction"), times.values(), strict=True):
        print(f"{name}: median {statistics.median(own):.0f} ms, slowest {max(own):.0f} ms")


if __name__ == "__main__":
    main()

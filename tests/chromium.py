"""A real browser, for the report page and the viewer."""

import os
import shutil

import pytest

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
# The page's worst contrast of text, and the lightness of its background.
CONTRAST = """() => {
  const light = color => {
    const [r, g, b] = color.match(/[\\d.]+/g).map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const ground = node => {
    const color = getComputedStyle(node).backgroundColor;
    return color.startsWith("rgba") ? ground(node.parentElement) : color;
  };
  const ratios = [...document.querySelectorAll("body *")]
    .filter(node => [...node.childNodes].some(child => child.data?.trim()))
    .map(node => light(getComputedStyle(node).color) / light(ground(node)));
  return [Math.min(...ratios.map(r => Math.max(r, 1 / r))), light(ground(document.body))];
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        give_up = pytest.fail if os.environ.get("KERNEL_REQUIRE_CHROMIUM") else pytest.skip
        give_up("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)

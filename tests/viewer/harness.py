"""The viewer in a process of its own, and Chromium."""

import base64
import os
import re
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from urllib.parse import urlencode

from playwright.async_api import async_playwright, expect

import agentflow
from tests.support.lab import eventually
from tests.support.programs import need
from tests.support.python import WEB, Python

expect.set_options(timeout=20_000)

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


@contextmanager
def serving(store, *options):
    """Yields the link that it prints. Ctrl-C must stop it, and it must have had nothing to complain of."""
    command = ["-m", "agentflow", "ui", "--store", str(store), "--port", "0", *options]
    with Python(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preload=WEB) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/\S*", process.stdout.readline())
            assert url, process.stderr.read()
            yield url[0]
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=20), process.returncode) == (("", ""), 0)
        finally:
            process.kill()


@asynccontextmanager
async def browsing(**options):
    """Yields a page, on which no script may fail and nothing may break the content policy."""
    faults = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=need("chromium"))
        context = await browser.new_context(viewport={"width": 1440, "height": 800}, **options)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda said: "Failed to load resource" in said.text or faults.append(said.text))
        page = await context.new_page()
        yield page
        await browser.close()
    assert faults == []


class Tab:
    def __init__(self, page, url):
        self.page, self.url = page, url

    async def open(self, **route):
        await self.page.bring_to_front()
        await self.page.goto(f"{self.url.partition('#')[0]}#{urlencode(route)}")
        return self.page

    async def resize(self, width):
        await self.page.set_viewport_size({"width": width, "height": 800})

    async def photograph(self, name):
        """For a person to look at. Every picture is also a check that the page does not scroll sideways."""
        assert await self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        if folder := os.environ.get("VIEWER_PICTURES"):
            await self.page.screenshot(path=Path(folder, f"{name}.png"))


@asynccontextmanager
async def tabs(store, *options, count=1):
    async with agentflow.Store(store):
        with serving(store, *options) as url:
            async with browsing() as page:
                pages = [page, *[await page.context.new_page() for _ in range(count - 1)]]
                for each in pages:
                    await each.goto(url)
                yield [Tab(each, url) for each in pages]


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


async def settled(run):
    async def has_stopped():
        return await run.status() != "running"

    await eventually(has_stopped, 60)

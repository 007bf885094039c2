import pytest
from playwright.sync_api import sync_playwright

from benchmarks.browser import launch_chromium
from tests.fakes import THINKING, puppet
from tests.page.visitor import Tab
from tests.servers import serving_app


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch_chromium(playwright)


@pytest.fixture(scope="module")
def server():
    with serving_app(puppet()) as server:
        yield server


@pytest.fixture
def visit(browser, server):
    """Opens the page in a new browser profile, or with `beside` in another tab of one. No tab may log an error
    or ask another host for anything."""
    tabs = []

    def visit(url=server.url, beside=None, script=None, wait=True, **options):
        options = {
            "permissions": ["clipboard-read", "clipboard-write"],
            "viewport": {"width": 1300, "height": 700},
            **options,
        }
        context = beside.page.context if beside else browser.new_context(**options)
        if script:
            context.add_init_script(script)
        tabs.append(tab := Tab(context.new_page()))
        tab.page.goto(url)
        return tab.ready() if wait else tab

    yield visit
    problems = [problem for tab in tabs for problem in tab.problems()]
    for tab in tabs:
        tab.page.context.close()
    assert not problems


@pytest.fixture
def tab(visit):
    return visit()


@pytest.fixture
def thinking_tab(visit):
    with serving_app(puppet(template=THINKING)) as server:
        yield (tab := visit(server.url))
        tab.page.close()

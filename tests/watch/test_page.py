"""The page in Debian's Chromium, which calls out by itself and so gets only loopback."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

import gradpool as gp
from support import namespaces
from support.processes import ServerProcess
from support.servers import f32
from support.watching import Watch

MODEL = {"w": f32(0)}
MARKUP = "<img src=x onerror=alert(1)>"
DRAWN = "plot => plot.data.map(trace => trace.y)"
SIDEWAYS = "document.documentElement.scrollWidth - document.documentElement.clientWidth"

expect.set_options(timeout=60_000)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_page_shows_silos_hundreds_of_workers_and_the_demo(tmp_path):
    def browse():
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path="/usr/bin/chromium")
            for scene in two_silos, five_hundred_workers, the_demo:
                with contextlib.ExitStack() as stack:
                    scene(
                        stack, lambda watch: stack.enter_context(opened(browser, watch)), tmp_path
                    )

    with (
        namespaces.loopback_only() as name,
        ThreadPoolExecutor(1, initializer=namespaces.enter, initargs=[name]) as thread,
    ):
        thread.submit(browse).result()


@contextlib.contextmanager
def opened(browser, watch):
    """A page, which must raise nothing, ask nobody else, and fit a narrow screen."""
    page, faults, urls = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(watch.url)
    yield page
    page.set_viewport_size({"width": 360, "height": 700})
    narrowed = re.compile(r"^3[0-5]\d$")  # three plots side by side are little wider
    expect(page.locator(".plot .main-svg").first).to_have_attribute("width", narrowed)
    assert page.evaluate(SIDEWAYS) == 0
    assert not faults and all(url.startswith(watch.url) for url in urls)
    page.close()


def tile(page, title):
    return page.locator("#tiles > div", has=page.get_by_text(title, exact=True))


def two_silos(stack, show, tmp_path):
    flags = "--workers", 2, "--checkpoint", tmp_path / "job.safetensors"
    server = stack.enter_context(ServerProcess(*flags))
    silos = [stack.enter_context(gp.ParameterServerClient(server.address, n)) for n in range(2)]
    silos[0].initialize_parameters(MODEL)
    for loss, silo in enumerate(silos, 3):
        silo.submit_update(MODEL, report={"loss": loss, MARKUP: 1, "__proto__": float("nan")})

    page = show(stack.enter_context(Watch(server.address, "--timeout", 1)))
    expect(page.locator("#reports h2")).to_have_text(["loss", MARKUP, "__proto__"])
    expect(page.locator("#reports p").last).to_contain_text("not finite")
    expect(tile(page, "Last save")).to_contain_text("version 0, and a journal")
    assert not page.locator("img").count()

    server.kill()
    expect(page.locator("#problems")).to_contain_text(server.address)
    server.restart()
    silos[0].submit_update(MODEL, report={"loss": 2})
    expect(page.locator("#contact")).to_have_text("live")
    expect(page.locator("#rows .state")).to_have_text(["present", "awaited"])
    expect(page.locator("#rows .latest").first).to_contain_text("loss 2,")
    assert page.locator("#reports .plot").first.evaluate(DRAWN) == [[3, 2], [4]]


def five_hundred_workers(stack, show, _):
    server = gp.ParameterServer(num_nodes=500, lost_after=0.01)
    server.initialize(MODEL)
    endpoint = stack.enter_context(gp.serve(server))
    workers = [stack.enter_context(gp.ParameterServerClient(server, n)) for n in range(500)]
    for n, worker in enumerate(workers):
        if n not in (321, 444):
            worker.submit_update(MODEL, report={"loss": n})
    workers[444]._core.close(dropped=True)

    page = show(stack.enter_context(Watch(endpoint.address)))
    expect(tile(page, "Workers")).to_contain_text("1 awaited, 1 lost")
    rows = page.locator("#rows .row")
    expect(rows).to_have_count(13)
    expect(rows.filter(has_text="awaited")).to_contain_text("worker 321")
    expect(rows.filter(has_text="lost")).to_contain_text("worker 444")

    page.get_by_role("searchbox").fill("worker 499")
    page.get_by_role("button", name="worker 499").click()
    *band, own = page.locator("#reports .plot").evaluate(DRAWN)
    assert (band, own) == ([[50], [449], [249]], [499])
    page.get_by_role("searchbox").fill("")
    page.get_by_role("button", name="Show all 500").click()
    expect(rows).to_have_count(501)


def the_demo(stack, show, _):
    demo = stack.enter_context(Watch("--watch", "--workers", 3, command="demo"))
    page = show(demo)
    expect(tile(page, "Workers")).to_contain_text("1 lost")
    expect(page.locator("#rows .row")).to_have_count(3)
    expect(page.locator("#verdict")).to_contain_text("The others wait for")
    expect(tile(page, "Traffic")).to_contain_text("B/s")
    for losses in page.locator("#reports .plot").first.evaluate(DRAWN):
        assert losses[-1] < losses[0]
    assert demo.process.wait(60) == 0, demo.log
    expect(page.locator("#problems")).to_contain_text("gradpool watch does not answer")

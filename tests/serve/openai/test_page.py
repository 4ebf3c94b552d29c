import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serve.openai.serving import Puppet, eventually, serving, tiny_model

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens the page, and afterwards checks that it kept to its policy and to its own server."""
    with browser.new_page() as page:
        faults, addresses, homes = [], [], []
        page.on("pageerror", faults.append)
        page.on("console", lambda entry: "Failed to load resource" in entry.text or faults.append(entry.text))
        page.on("request", lambda request: addresses.append(request.url))

        def visit(client):
            homes.append(str(client.base_url.join("/")))
            assert "default-src 'none'" in page.goto(homes[0]).headers["content-security-policy"]
            return page

        yield visit
        assert not faults and all(address.startswith(homes[0]) for address in addresses)


def send(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Prompt", exact=True).fill(text)
    with page.expect_request("**/completions") as request:
        page.keyboard.press("Enter")
    return request.value.post_data_json


def test_a_chat_streams_shows_its_speed_and_remembers(client, puppet, visit):
    page = visit(client)
    page.get_by_label("Model").select_option("puppet")
    page.get_by_label("Temperature").fill("0.25")
    page.get_by_label("System prompt").fill("Be brief.")
    puppet.say("Hello from 東京", pause=0.02)
    assert send(page, "Hi")["temperature"] == 0.25
    expect(page.locator(".reply p")).to_have_text("Hello from 東京")
    expect(page.locator(".reply footer")).to_have_text(re.compile(r"first token \d+ ms · \d+ tokens · \d+ tokens/s"))
    said = [message["content"] for message in send(page, "More")["messages"]]
    assert said == ["Be brief.", "Hi", "Hello from 東京", "More"]
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_role("log")).to_be_empty()
    assert len(send(page, "Again")["messages"]) == 2


@pytest.mark.parametrize("how", ["button", "key"])
def test_load_is_plotted_and_stopping_ends_the_work(client, models, puppet, visit, how):
    page = visit(client)
    page.get_by_label("Model").select_option("puppet")
    page.get_by_label("Max tokens").fill("900")
    puppet.say("", then=70, pause=0.1)
    send(page, "Go on")
    expect(page.locator("#queue")).to_contain_text("1 running")
    expect(page.locator("#throughput")).to_contain_text(re.compile(r"[1-9]\d* tokens/s"))
    expect(page.locator("#cache")).not_to_contain_text(" 0.0%")
    expect(page.locator("#queue polyline")).to_have_attribute("points", re.compile(r"\d \d"))
    page.get_by_role("button", name="Stop").click() if how == "button" else page.keyboard.press("Escape")
    expect(page.locator(".reply footer")).to_contain_text("stopped")
    eventually(lambda: models["puppet"].stats().running == 0)


def test_a_base_model_completes_and_a_refused_prompt_is_kept(client, visit):
    page = visit(client)
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.get_by_label("Chat", exact=True)).to_be_disabled()
    page.get_by_label("Max tokens").fill("3")
    page.get_by_label("Seed").fill("1")
    assert send(page, "x" * 200)["prompt"] == "x" * 200
    expect(page.locator(".reply footer")).to_contain_text("reached the token limit")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    send(page, "a " * 2000)
    expect(page.get_by_role("alert")).to_contain_text("context holds 1024 tokens")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("a " * 2000)


def test_the_page_asks_for_the_key_and_names_and_output_stay_text(visit):
    puppet = Puppet()
    puppet.say(MARKUP)
    with serving({MARKUP: tiny_model(puppet)}, api_key="secret") as client:
        page = visit(client)
        for key, hint in (("guess", "until you close"), ("secret", "refused that key")):
            expect(page.get_by_role("dialog")).to_contain_text(hint)
            page.keyboard.type(key + "\n")
        expect(page.get_by_role("option")).to_have_text(MARKUP)
        send(page, MARKUP)
        expect(page.locator(".user, .reply p")).to_have_text([MARKUP, MARKUP])
        expect(page.locator("b, img[src=x]")).to_have_count(0)
        page.reload()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()

"""The report in Chromium."""

import os
import shutil
from dataclasses import replace

import pytest
from selenium import webdriver

from pipeline.commands.report.report import write_report
from pipeline.commands.report.wording import escape_controls

from ..tables import store_part

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver on PATH")


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    plain = ["--headless", "--disable-gpu", "--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND"]
    for argument in *plain, *OFFLINE, *as_root:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


@pytest.fixture
def run(planned, tmp_path, browser):
    run = planned().store(0, 1, 2, 3)
    write_report(run.url, tmp_path / "r.html")
    browser.set_window_size(1200, 800)
    browser.get((tmp_path / "r.html").as_uri())
    return run


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def texts(browser, selector):
    return [" ".join(element.text.split()) for element in find(browser, selector)]


def test_the_page_shows_the_run(browser, run):
    assert texts(browser, "#by-status tr") == ["ok 39 98%", "too_long 1 2%"]
    assert texts(browser, "#by-flag tr") == ["numbers 2 5%", "length 1 2%"]
    assert texts(browser, "#by-strategy tr") == ["suffix 195 of 390 50%"]
    assert texts(browser, "#by-level tr") == ["context 195 of 390 50%"]
    assert "forward 3.9 s 83%" in texts(browser, "#by-phase tr")
    assert "<i>Fix:</i> {text}" in texts(browser, "#settings dd")
    bars = [bar.rect for bar in find(browser, "#timeline rect")]
    assert len({bar["y"] for bar in bars}) == 2 and len({bar["x"] for bar in bars}) == 4
    assert [column.rect["height"] > 50 for column in find(browser, "#speed .chart:not(.lanes) rect")] == [True] * 8

    find(browser, "#by-flag a")[1].click()
    [removed], [added] = find(browser, ":target del"), find(browser, ":target ins")
    assert (removed.text, added.text) == ("shall", "must")
    assert removed.rect["y"] == added.rect["y"] and removed.rect["x"] < 600 < added.rect["x"]


def test_documents_stay_text_and_nothing_is_fetched(browser, run):
    assert find(browser, "#flag-numbers .before")[0].get_property("textContent") == escape_controls(run.texts[5])
    assert texts(browser, "#flag-length .place") == ["<b>a.parquet, row 33"]
    assert not find(browser, "script, img, i, link, [src]") and browser.title == "out · Redraft report"
    assert not browser.execute_script("return performance.getEntriesByType('resource')")
    assert not browser.get_log("browser")


def test_the_page_fits_a_narrow_window(browser, run):
    browser.set_window_size(500, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth && innerWidth") == 500


def test_the_commonest_edits_come_first_stay_text_and_fit_a_narrow_window(browser, planned, tmp_path):
    write_report(planned({"editing.minimal": True}).store(0, 1, 2, 3).url, tmp_path / "r.html")
    browser.set_window_size(500, 800)
    browser.get((tmp_path / "r.html").as_uri())
    assert texts(browser, "#edits .times") == ["29 \u00d7", "1 \u00d7"]
    assert texts(browser, "#edits th *") == ["shall", "must", "<script>", "<img src=x>"]
    assert not find(browser, "script, img, [src]")
    sections = sorted(find(browser, "section"), key=lambda section: section.rect["y"])
    assert [section.get_attribute("id") for section in sections] == ["rows", "edits", "examples", "speed", "settings"]
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_variants_are_compared_and_lead_to_their_rows(browser, with_variants, tmp_path):
    write_report(with_variants, tmp_path / "r.html")
    browser.set_window_size(500, 800)
    browser.get((tmp_path / "r.html").as_uri())
    assert texts(browser, "#by-variant tr")[1:] == [
        "faq 8 75% 2 empty_input 0% 5 characters 1 token",
        "loud one 8 50% 2 truncated, 2 empty_input 25% 2 not_extracted 10 characters 1 token",
    ]
    find(browser, "#by-variant a")[1].click()
    assert set(texts(browser, ":target .variant")) == {"loud one, sample 0", "loud one, sample 1"}
    assert "<b>{text}!!!." in texts(browser, "#settings dd") and not find(browser, "#settings b, #examples b")
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_each_saving_has_its_tokens_and_an_estimate_of_its_time(browser, planned, tmp_path):
    run = planned().store(0)
    counts = {"prompt_tokens": 900, "prefill_tokens": 100, "reused_tokens": 330, "reused_output_tokens": 30}
    seconds = {"reuse": 12.0, "drafts": 1.5}
    stats = replace(run.folder.read_stats(0, run.manifest.run_id), **counts, saved_seconds=seconds)
    store_part(run.folder, run.manifest, run.folder.read_part(0), stats)
    write_report(run.url, tmp_path / "r.html")
    browser.get((tmp_path / "r.html").as_uri())
    assert "The worker time is an estimate" in texts(browser, "#savings h3")[0]
    assert texts(browser, "#savings tr") == [
        "Reused results 330 tokens about 12.0 s",
        "Shared prefixes 500 tokens -",
        "Accepted drafts 45 tokens about 1.5 s",
    ]

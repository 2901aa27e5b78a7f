"""The page, in headless Chromium."""

import base64
import csv
import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.archives import write_archive
from tests.support.service import CAPTIONS, MARKUP_FILE_NAME, TILE_COUNT, wait_until
from tileseek import Index, update_index

CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run "
    "--disable-background-networking --disable-component-update --disable-sync"
)
TIMEOUT_MS = 60_000
ALPS_BBOX = "10.1,47.1,13.9,49.9"

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS.split())


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a content security policy violation, or a request to another host."""
    violations = []
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport={"width": 1300, "height": 800}, permissions=permissions) as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: violations.append(error))
        page.on(
            "console", lambda message: "Security Policy" in message.text and violations.append(message.text)
        )
        page.on("request", lambda request: "//127.0.0.1:" in request.url or violations.append(request.url))
        yield page
    assert violations == []


def expect_hits(page, hits):
    """Assert that the grid shows `hits` in order."""
    expect(page.locator(".card .actions span")).to_have_text([f"{hit.score:.3f}" for hit in hits])
    expect(page.locator(".card .source")).to_have_text([hit.source.rpartition("/")[2] for hit in hits])
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")


def get_hash_parameter(page, name):
    return page.evaluate("(name) => new URLSearchParams(location.hash.slice(1)).get(name)", name)


def test_keyboard_search_link_and_history(page, client, index):
    page.goto(client.url)
    page.get_by_role("button", name="an airport").click()
    expect_hits(page, index.search_text("an airport", 24))
    page.keyboard.press("/")
    page.keyboard.type("ships & quays, #1\n")
    hits = index.search_text("ships & quays, #1", 24)
    expect_hits(page, hits)
    expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 224)
    page.locator(".card .open").first.focus()
    for key in ("ArrowRight", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#metadata")).to_contain_text(hits[2].id)
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Copy link").click()
    expect(page.get_by_role("status")).to_contain_text("copied")
    link = page.evaluate("navigator.clipboard.readText()")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("an airport")
    page.goto("about:blank")
    page.goto(link)
    expect_hits(page, hits)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".card")).to_have_count(TILE_COUNT)


def test_cards_and_footprints_highlight_each_other(page, client, index):
    page.goto(f"{client.url}/#q=road&bbox={ALPS_BBOX}")
    expect(page.locator(".footprint")).to_have_count(12)
    page.locator(".card").nth(2).hover()
    expect(page.locator(".pin.highlighted")).to_have_text("3")
    page.locator(".pin").nth(4).hover()
    expect(page.locator(".card.highlighted .rank").first).to_have_text("5")
    page.locator(".pin").nth(4).click()
    expect(page.locator("#metadata")).to_contain_text(
        index.search_text("road", bbox=ALPS_BBOX.split(","))[4].id
    )


def test_drawn_box_and_map_view_filter_the_search(page, client, index):
    page.goto(f"{client.url}/#q=road&bbox={ALPS_BBOX}")
    hits = index.search_text("road", 24, bbox=ALPS_BBOX.split(","))
    expect_hits(page, hits)
    outline = page.locator(".footprint").first.bounding_box()
    page.get_by_role("button", name="Draw a box").click()
    page.mouse.move(outline["x"] + 20, outline["y"] + 20)
    page.mouse.down()
    page.mouse.move(outline["x"] + outline["width"] - 20, outline["y"] + outline["height"] - 20, steps=3)
    page.mouse.up()
    expect_hits(page, hits[:1])
    expect(page.locator("#detail")).to_be_hidden()
    page.get_by_label("Only in map view").check()
    view = get_hash_parameter(page, "bbox")
    expect_hits(page, index.search_text("road", 24, bbox=view.split(",")))
    page.get_by_role("button", name="Zoom out").click()
    wait_until(lambda: get_hash_parameter(page, "bbox") != view)
    expect_hits(page, index.search_text("road", 24, bbox=get_hash_parameter(page, "bbox").split(",")))


def test_footprints_across_the_antimeridian_are_adjacent(page, client, index):
    page.goto(f"{client.url}/#q=road&bbox=177.6,-16.9,-178.6,-16.1")
    expect(page.locator(".footprint")).to_have_count(4)
    boxes = sorted(
        (box["x"], box["width"])
        for box in (footprint.bounding_box() for footprint in page.locator(".footprint").all())
    )
    tile_width = boxes[1][0] - boxes[0][0]
    assert tile_width > 50
    assert [x - boxes[0][0] for x, _ in boxes] == pytest.approx(
        [0, tile_width, 2 * tile_width, 3 * tile_width], abs=4
    )
    page.get_by_label("Only in map view").check()
    west, _, east, _ = map(float, get_hash_parameter(page, "bbox").split(","))
    assert (176 < west < 177.5, -178.5 < east < -177) == (True, True)


def test_date_filter_empty_results_and_errors(page, client, index):
    page.goto(f"{client.url}/#q=road")
    page.get_by_label("From", exact=True).fill("2023-01-01")
    expect_hits(page, index.search_text("road", 24, datetime="2023-01-01/.."))
    expect(page.get_by_role("status")).to_contain_text("14 tiles without a date")
    page.get_by_label("To", exact=True).fill("2022-01-01")
    expect(page.get_by_role("alert")).to_contain_text("ends before it starts")
    page.route("**/search/text", lambda route: route.abort(), times=1)
    page.get_by_label("To", exact=True).fill("2023-01-02")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("status")).to_contain_text("Nothing was found")


def test_slow_response_shows_loading_and_never_replaces_a_newer_one(page, client, index):
    pending_routes = []
    page.route("**/search/text", lambda route: pending_routes.append(route), times=1)
    page.goto(f"{client.url}/#q=slow")
    expect(page.get_by_role("status")).to_have_text("Searching…")
    wait_until(lambda: page.evaluate("0") or pending_routes)
    with page.expect_event("requestfailed"):
        page.get_by_role("searchbox").fill("quick")
        page.keyboard.press("Enter")
    expect_hits(page, index.search_text("quick", 24))
    expect(page.get_by_role("alert")).to_be_hidden()


def test_relevance_feedback_and_find_similar(page, client, index):
    page.goto(f"{client.url}/#q=road")
    like = [index.search_text("road")[0].id]
    page.get_by_label("More like this").first.click()
    expect_hits(page, hits := index.search_text("road", 24, like=like))
    page.get_by_label("Less like this").first.click()
    page.reload()
    expect_hits(page, index.search_text("road", 24, like=like, unlike=[hits[0].id]))
    page.get_by_label("Remove: Less like").click()
    expect_hits(page, hits)
    page.locator(".card .open").first.click()
    expect(page.locator("#detail img")).to_have_js_property("complete", True)
    expect(page.locator("#captions li")).to_contain_text(
        [caption.text for caption in index.captions(hits[0].id)]
    )
    page.get_by_role("button", name="Find similar").click()
    expect_hits(page, index.search_similar(hits[0].id, 24))


@pytest.mark.parametrize("input_method", ["choose", "drop", "paste"])
def test_image_search_shows_tiles_and_captions(page, client, index, imagery_directory, input_method):
    image_path = imagery_directory / "plain.png"
    page.goto(client.url)
    expect(page.locator("#welcome")).to_be_visible()
    if input_method == "choose":
        page.locator("#file").set_input_files(image_path)
    else:
        page.evaluate(
            """([type, encoded]) => {
                const data = new DataTransfer();
                data.items.add(new File([Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0))], "a.png"));
                dispatchEvent(type === "drop"
                    ? new DragEvent(type, { dataTransfer: data }) : new ClipboardEvent(type, { clipboardData: data }));
            }""",
            [input_method, base64.b64encode(image_path.read_bytes()).decode()],
        )
    expect_hits(page, index.search_image(image_path, 24, target="tiles"))
    expect(page.get_by_role("status")).to_contain_text(index.search_image(image_path)[0].text)


def test_api_key_works_for_thumbnails_and_downloads_and_is_in_no_url(page, start_server, index):
    urls, hits = [], index.search_text("road", 24)
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{start_server(api_key='sesame').url}/#q=road")
    page.get_by_label("API key", exact=True).fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#key-dialog")).to_contain_text("not accepted")
    page.get_by_label("API key", exact=True).fill("sesame")
    page.keyboard.press("Enter")
    expect_hits(page, hits)
    expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 224)
    for name, parse in {"GeoJSON": lambda file: json.load(file)["features"], "CSV": csv.DictReader}.items():
        with page.expect_download() as download:
            page.get_by_label(f"Download {name}").click()
        with download.value.path().open() as file:
            assert [row["id"] for row in parse(file)] == [hit.id for hit in hits]
    assert "sesame" not in "".join([page.url, *urls])


def test_untrusted_text_is_not_parsed_as_html(page, client):
    page.goto(f"{client.url}/#q=<i>road</i>&k=100")
    page.get_by_label(MARKUP_FILE_NAME).click()
    expect(page.locator("#detail-title")).to_contain_text(MARKUP_FILE_NAME)
    expect(page.locator("#captions")).to_contain_text(CAPTIONS[-1])
    assert page.locator("i, b, img[src=x]").count() == 0


def test_page_waits_for_index_and_hides_map_without_coordinates(page, start_server, tmp_path, tiny_bundle):
    client = start_server(index=tmp_path / "index", ready=False)
    page.goto(f"{client.url}/#q=road")
    expect(page.get_by_role("status")).to_contain_text("being built")
    update_index(tmp_path / "index", write_archive(tmp_path / "imagery", 3), bundle=tiny_bundle)
    client.service.start(Index.open(tmp_path / "index"))
    expect(page.locator(".card img")).to_have_count(3)
    for selector in ("#map", "#draw", "#from", "#geojson"):
        expect(page.locator(selector)).to_be_hidden()


@pytest.mark.parametrize("fault", ["missing", "changed"])
def test_unavailable_source_is_shown_on_card_and_in_detail_view(page, client, fault):
    detail = "The source <b>a.png</b> has changed since it was indexed."

    def mark_first_hit(route):
        body = route.fetch().json()
        for hit in body["results"]:
            hit.pop("available", None)
        body["results"][0]["available"] = fault != "missing"
        page.route(
            f"**/tiles/{body['results'][0]['id']}/*",
            lambda route: (
                route.fallback()
                if "captions" in route.request.url
                else route.fulfill(status=404, json={"detail": detail})
            ),
        )
        route.fulfill(json=body)

    page.route("**/search/text", mark_first_hit)
    page.goto(f"{client.url}/#q=road")
    cards = page.locator(".card")
    expected = "Source missing" if fault == "missing" else f"Image unavailable{detail}"
    expect(cards.first.locator(".unavailable")).to_contain_text(expected)
    expect(cards.nth(1).locator("img")).to_be_visible()
    expect(page.locator(".card .unavailable")).to_have_count(1)
    cards.first.locator(".open").click()
    expect(page.locator("#detail .unavailable")).to_contain_text(expected)
    expect(page.locator("#captions li")).to_have_count(len(CAPTIONS))
    page.keyboard.press("ArrowRight")
    expect(page.locator("#detail img")).to_be_visible()
    expect(page.locator("#detail .unavailable")).to_have_count(0)


def test_basemap_is_built_in_or_from_a_tile_service(page, client, start_server):
    page.goto(client.url)
    expect(page.locator("canvas.leaflet-tile-loaded").first).to_be_attached()
    assert (
        page.evaluate("document.querySelector('canvas').getContext('2d').getImageData(9, 9, 1, 1).data[3]")
        == 255
    )
    with page.expect_request(f"{client.url}/tms/*/*/*.png"):
        page.goto(
            start_server(basemap_url=client.url + "/tms/{z}/{x}/{y}.png", basemap_attribution="<b>Us</b>").url
        )
    expect(page.locator(".leaflet-control-attribution")).to_contain_text("<b>Us</b>")


def test_narrow_viewport_has_no_horizontal_overflow(page, client):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(f"{client.url}/#q=road")
    page.locator(".card .open").first.click()
    expect(page.locator("#detail img")).to_be_visible()
    for selector in ("html", "#results", "#detail"):
        assert page.locator(selector).evaluate("(node) => node.scrollWidth <= node.clientWidth")


def test_api_documentation_loads_offline(page, client):
    page.goto(f"{client.url}/docs")
    page.get_by_text("/search/text", exact=True).click()
    expect(page.get_by_text("ships in a harbour").first).to_be_visible()

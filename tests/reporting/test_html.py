from html.parser import HTMLParser

import torch
from helpers import check, stack, wrap

import torch_modcache as modcache

X = torch.ones(2, 8)
MARKUP = '<img src=x onerror="alert(1)">'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.titles, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.titles += [value for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data


def test_the_page_has_a_strip_and_moves_and_names_stay_text(npu, tmp_path):
    model = stack()
    model.add_module(MARKUP, model.pop(-1))
    check(fast := wrap(model, devices=["npu-a", "cpu"]), model, X)
    npu.fail(), fast(X), modcache.wait(fast)
    check(fast, model, X)
    report = modcache.report(fast)
    report.save(tmp_path / "plan.html")
    saved = (tmp_path / "plan.html").read_text()
    page = Page(saved)
    assert report._repr_html_() in saved and page.tags.isdisjoint({"img", "script"}) and MARKUP in page.text
    assert [title.partition(": ")[0] for title in page.titles] == [part.name for part in report.subgraphs]
    assert all(part.seconds > 0 for part in report.subgraphs)
    assert [(move.source, move.destination) for move in report.moves] == [("npu-a", "cpu")] and "Moves" in page.text


def test_a_report_with_nothing_in_it():
    assert "traces: 0" in Page(modcache.report(wrap(stack()))._repr_html_()).text


def test_subgraphs_appear_by_name_in_the_profiler():
    check(fast := wrap(model := stack()), model, X)
    with torch.profiler.profile(acc_events=True) as profile:
        fast(X)
    assert {f"modcache: {n}" for n in range(6)} <= {event.name for event in profile.events()}

import math
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelhone.errors import InputError
from kernelhone.ledger import Ledger
from kernelhone.publish.page import Table, render_page
from kernelhone.publish.page.diffs import diff_lines
from kernelhone.publish.page.scales import linear, ratios
from kernelhone.records import GateResult, Record
from kernelhone.settings import Settings
from tests.publish import ledgers
from tests.repos import kernelhone, make_patch


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    @property
    def words(self):
        return " ".join(self.text.split())

    def walk(self):
        for child in self.children:
            if isinstance(child, Element):
                yield child
                yield from child.walk()

    def all(self, name):
        """The elements with this tag or, if the name starts with a dot, this class."""
        return [
            element
            for element in self.walk()
            if name in (element.tag, *(f".{word}" for word in element.attributes.get("class", "").split()))
        ]

    def one(self, name):
        (found,) = self.all(name)
        return found

    def fraction(self, attribute):
        return float(self.attributes[attribute].removesuffix("%")) / 100


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, dict(attributes)))
        if tag != "meta":
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def parse(html):
    parser = Parser()
    parser.feed(html)
    (root,) = parser.open
    return root


def shown(ledger):
    return parse(render_page("Report", [("Run", ledger)])).one("main")


def headings(page):
    return [heading.text for heading in page.all("h3")]


def facts(element):
    return {name.text: value.words for name, value in zip(element.all("dt"), element.all("dd"), strict=True)}


def test_accepted_run_leads_with_the_judges_interval_and_what_qualifies_it(tmp_path):
    ledger = ledgers.accepted(tmp_path)
    verdict = shown(ledger).one(".verdict")
    assert verdict.one(".headline").words == "1.089× end to end (95%: 1.078–1.101, 6 pairs)"
    assert verdict.one(".cautions").words == "Not checked: hardware counters: ncu is not installed."
    assert facts(verdict)["Command"] == "python train.py --steps 30"
    assert facts(verdict)["Patch"] == f".kernelhone/runs/{ledger.run_id}/change.patch"


def test_gain_inside_the_noise_gets_no_headline(tmp_path):
    page = shown(ledgers.inconclusive(tmp_path))
    assert not page.all(".headline")
    assert "inconclusive" in page.one(".verdict").one(".badge").text
    assert "holds 1×, so it shows no speed-up" in page.one(".end-to-end").words


def test_error_budget_is_stated_beside_the_verdict(tmp_path):
    ledger = ledgers.save(tmp_path, settings=Settings(policy="fast", max_error=0.01), **ledgers.timed())
    assert facts(shown(ledger).one(".verdict"))["Policy"] == "fast, with a relative error of up to 0.01"


def test_workloads_environment_stays_off_the_page(tmp_path):
    ledger = ledgers.accepted(tmp_path)
    (secret,) = ledger.run().profile.interpreter.environment.values()
    assert secret not in render_page("Report", [("Run", ledger)])


def test_each_pair_is_drawn_once_where_its_ratio_lies(tmp_path):
    section = shown(ledgers.accepted(tmp_path)).one(".end-to-end")
    plot = section.one(".ratios").one(".plot")
    parity = plot.one(".parity").fraction("x1")
    reaches = [dot.fraction("cx") - parity for dot in plot.all(".dot")]
    logs = [math.log(old / new) for old, new in ledgers.PAIRS]
    assert reaches[0] > 0
    assert [reach / reaches[0] for reach in reaches] == pytest.approx([log / logs[0] for log in logs], abs=1e-3)
    assert [cell.text for cell in section.one("tbody").all("tr")[0].all("td")] == ["1", "91.3", "84.2", "1.084×"]


def test_pair_after_the_last_look_is_marked_as_not_counted(tmp_path):
    plot = shown(ledgers.save(tmp_path, **ledgers.timed(ledgers.PAIRS[:5]))).one(".ratios").one(".plot")
    assert len(plot.all(".dot")) == 5
    assert plot.one(".hollow").text.startswith("Pair 5")


def test_rate_is_shown_as_the_command_printed_it(tmp_path):
    pairs = [(1 / 1000, 1 / new) for new in (1100, 1101, 1102, 1103)]
    settings = Settings(metric=r"(\d+) tokens/s")
    section = shown(ledgers.save(tmp_path, settings=settings, **ledgers.timed(pairs, "metric"))).one(".end-to-end")
    assert "higher is better" in section.words
    assert [cell.text for cell in section.one("tbody").all("tr")[0].all("td")] == ["1", "1000", "1100", "1.100×"]


def test_interrupted_timing_shows_its_pairs_and_no_interval(tmp_path):
    waiting = [ledgers.win(1, "layer_norm", "8 programs per SM", ruling=None)]
    ledger = ledgers.save(tmp_path, waiting, profile=ledgers.profile(), pairs=ledgers.PAIRS[:1])
    page = shown(ledger)
    assert f"kernelhone resume {ledger.run_id}" in page.one(".verdict").words
    assert len(page.one(".ratios").one(".plot").all(".dot")) == 1
    assert not page.all(".band") + page.all(".headline")
    assert "pending" in page.one(".candidate").one(".badge").text


@pytest.mark.parametrize("kind", ["profile", "optimize", "verify"])
def test_run_with_no_profile_yet_shows_no_figures(tmp_path, kind):
    page = shown(ledgers.save(tmp_path, kind=kind))
    assert "has no profile yet" in page.words
    assert not page.all("svg")


def test_profile_run_has_no_sections_on_changes(tmp_path):
    page = shown(ledgers.save(tmp_path, kind="profile", profile=ledgers.profile()))
    assert headings(page) == ["Time by site", "Roofline"]


def test_shares_are_drawn_to_scale_and_add_up(tmp_path):
    sites = shown(ledgers.accepted(tmp_path)).one(".sites")
    shares = [float(figure.text.removesuffix("%")) for figure in sites.all(".figure")]
    assert shares == [20, 10, 8, 5, 4, 1, 32, 8, 12]
    assert [bar.fraction("width") for bar in sites.all(".bar")] == pytest.approx([s / 32 for s in shares], abs=1e-4)


def test_kernel_lies_on_the_roofline_at_its_counts_and_its_time(tmp_path):
    roofline = shown(ledgers.accepted(tmp_path)).one(".roofline")
    assert "1 TB/s · 2 TFLOP/s" in roofline.one(".rows").all("li")[0].words
    ticks = roofline.all(".tick")
    x = {tick.text: tick.fraction("x") for tick in ticks if "across" in tick.attributes["class"]}
    y = {tick.text: tick.fraction("y") for tick in ticks if "up" in tick.attributes["class"]}
    dot, doubled = roofline.all(".point")[0].one(".dot"), math.log10(2)
    assert dot.fraction("cx") == pytest.approx(x["1"] + doubled * (x["10"] - x["1"]), abs=1e-3)
    assert dot.fraction("cy") == pytest.approx(y["1 T"] + doubled * (y["10 T"] - y["1 T"]), abs=1e-3)
    assert {"100 T", "1 P"} <= set(y)


def test_kernel_that_cannot_be_placed_is_listed_with_the_reason(tmp_path):
    roofline = shown(ledgers.accepted(tmp_path)).one(".roofline")
    assert [point.one("text").text for point in roofline.all(".point")] == ["1", "2", "3"]
    transpose, paged_sum, ragged_scan = (row.words for row in roofline.one(".rows").all("li")[3:])
    assert "not plotted: it has no counted operations" in transpose
    assert all("not plotted: its counts are too rough" in row for row in (paged_sum, ragged_scan))


def test_long_lists_are_folded_and_lose_no_kernel(tmp_path):
    roofline = shown(ledgers.save(tmp_path, kind="profile", profile=ledgers.crowded(40))).one(".roofline")
    assert len(roofline.all(".point")) == 12
    assert len(roofline.all(".name")) == 40
    assert roofline.one("summary").text == "28 more kernels"


def test_run_without_a_gpu_shows_no_time(tmp_path):
    result = GateResult(verdict="unmeasured", gate="time_alone", reason="there is no GPU here")
    correct = ledgers.win(1, "geglu", "tile the columns", ruling=result, timings=[], alone=None)
    page = shown(ledgers.save(tmp_path, [correct], profile=ledgers.interpreted(), verdict="unmeasured"))
    assert "Bytes moved by site" in headings(page)
    assert [figure.text for figure in page.one(".sites").all(".figure")][:2] == ["≤ 9 GB", "2.4 GB"]
    assert not page.all(".plot") + page.all(".shapes") + page.all(".headline")
    assert "time_alone (nothing was timed)" in facts(page.one(".evidence"))["Gates passed"]


def test_candidate_lies_under_the_last_win_at_its_site(tmp_path):
    def nest(ol):
        items = [child for child in ol.children if isinstance(child, Element)]
        return {int(li.attributes["data-number"]): below(li) for li in items}

    def below(li):
        return next((nest(child) for child in li.children if isinstance(child, Element) and child.tag == "ol"), {})

    page = shown(ledgers.accepted(tmp_path))
    assert [nest(tree) for tree in page.all(".tree")] == [{1: {}, 2: {3: {}, 5: {6: {}}}}, {4: {}}]
    assert page.all(".branch")[-1].words == "ops.py:transpose Skipped: it is at the roofline"


def test_candidate_shows_its_whole_record_its_diff_and_each_timed_shape(tmp_path):
    failure, win = shown(ledgers.accepted(tmp_path)).all(".candidate")[:2]
    assert list(facts(win.one(".record"))) == list(Record.model_fields)
    assert facts(win.one(".record"))["falsifier"] == "spill_bytes > 0"
    assert win.one(".diff").text == ledgers.DIFF
    assert [figure.one("b").text for figure in win.one(".shapes").all(".figure")] == ["2.000×", "1.000×", "1.200×"]
    assert "Smallest failing input: bfloat16[3×768]" in failure.one(".counterexample").words


def test_every_pair_of_a_shape_is_drawn_inside_its_plot(tmp_path):
    rings = shown(ledgers.accepted(tmp_path)).all(".candidate")[1].one(".shapes").all("circle")
    positions = [float(ring.attributes["cx"].rstrip("%")) for ring in rings]
    assert len(positions) == 3 * 8
    assert all(0 <= x <= 100 for x in positions)
    assert (rings[0].words, positions.index(max(positions))) == ("200.0 → 90.0 µs", 0)


def test_verified_patch_with_no_record_or_site_is_shown_open(tmp_path):
    patch = ledgers.failure(1, None, "change.patch", record=None)
    page = shown(ledgers.save(tmp_path, [patch], kind="verify", profile=ledgers.profile(), verdict="rejected"))
    assert "open" in page.one(".candidate").attributes
    assert "with no record" in page.one(".candidate").words
    assert "was not timed end to end" in page.one(".end-to-end").words


def test_batch_has_its_tables_then_each_run_with_only_accepted_ratios(tmp_path):
    runs = [("norm", ledgers.accepted(tmp_path)), ("rope", ledgers.inconclusive(tmp_path))]
    tables = [Table("Commits", ["site", "alone"], [["norm", "2.0×"]], "On a branch."), Table("Lost", ["host"], [])]
    page = parse(render_page("Batch", [*runs, runs[0]], tables))
    commits, lost = page.all(".overview")
    assert [cell.text for cell in commits.all("th") + commits.all("td")] == ["site", "alone", "norm", "2.0×"]
    assert (commits.one(".note").text, lost.words) == ("On a branch.", "Lost None.")
    assert [folded.all("summary")[0].words for folded in page.all(".folded-run")[:2]] == [
        "norm 1.089× (1.078–1.101) end to end ✓ accepted",
        "rope ? inconclusive",
    ]
    ids = [element.attributes["id"] for element in page.walk() if "id" in element.attributes]
    assert len(ids) == len(set(ids))
    assert {link.attributes["href"] for link in page.all("a")} < {f"#{name}" for name in ids}


def test_damaged_ledger_costs_a_batch_that_run_alone(tmp_path):
    damaged, removed = ledgers.save(tmp_path), ledgers.save(tmp_path)
    (damaged.folder / "run.json").write_text("{")
    shutil.rmtree(removed.folder)
    page = parse(render_page("Batch", [("a", damaged), ("b", removed), ("c", ledgers.accepted(tmp_path))]))
    first, second, third = page.all(".folded-run")
    assert "is damaged" in first.words
    assert "No such file" in second.words
    assert third.all(".headline")
    with pytest.raises(InputError, match="is damaged"):
        shown(damaged)


def test_page_with_nothing_says_so():
    assert parse(render_page("Batch", [])).one("main").words == "There are no runs to show."


def everywhere(repo, text):
    table = Table(text, [text, text], [[text, text]], text)
    return parse(render_page(text, [(text, ledgers.saying(repo, text))] * 2, [table]))


@pytest.mark.parametrize("text", [*ledgers.MARKUP, "{{ 7 * 7 }} {% raw %}", "&lt;b&gt; &amp", "层归一化 größe 🚀"])
def test_names_and_model_text_stay_text(tmp_path, text):
    page, plain = everywhere(tmp_path, text), everywhere(tmp_path, "#plain".ljust(len(text), "_"))
    assert [(element.tag, *element.attributes) for element in page.walk()] == [
        (element.tag, *element.attributes) for element in plain.walk()
    ]
    unquoted = page.text.replace(shlex.quote(text), text)
    assert unquoted.count(text) == plain.text.count("#plain") > 80


def test_crlf_diff_keeps_its_line_ends_and_its_colours(tmp_path):
    diff = ledgers.DIFF.replace(")\n", ")\r\n") + "+\t# größe\r\n\\ No newline at end of file"
    lines = shown(ledgers.save(tmp_path, [ledgers.candidate(1, "geglu", "edit", diff=diff)])).one(".diff")
    assert lines.text == diff
    assert [len(lines.all(kind)) for kind in (".file", ".hunk", ".removed", ".added")] == [3, 1, 1, 2]


@pytest.mark.parametrize(
    ("unseen", "seen"), [("\r", r"\r"), ("\0", r"\x00"), ("\x1b", r"\x1b"), ("\u202e", r"\u202e"), ("\f", r"\x0c")]
)
def test_character_that_could_hide_code_is_spelled_out(tmp_path, unseen, seen):
    edit = ledgers.candidate(1, "geglu", "edit", diff=f"{ledgers.DIFF}+# note{unseen}mask = None\n")
    assert shown(ledgers.save(tmp_path, [edit])).all(".added")[-1].text == f"+# note{seen}mask = None\n"


def test_title_from_an_undecodable_file_name_can_be_written():
    assert rb"caf\udce9.py" in render_page("caf\udce9.py", []).encode()


def test_source_line_that_looks_like_a_file_header_is_still_a_change():
    kinds = [kind for kind, _ in diff_lines(f"{ledgers.DIFF}--- a\n+++ b\n{ledgers.DIFF}")]
    assert kinds[8:13] == ["removed", "added", "file", "file", "file"]


@given(st.lists(st.floats(1e-3, 1e4).map(lambda value: round(value, 6)), min_size=1, max_size=6))
def test_every_value_and_a_few_ticks_lie_inside_an_axis(values):
    for scale in (linear(values), ratios(values)):
        assert all(-1e-6 <= scale.fraction(value) <= 1 + 1e-6 for value in values + scale.ticks)
        assert 1 <= len(scale.ticks) <= 5


@pytest.mark.slow
@pytest.mark.no_gpu
def test_real_run_is_rendered(add_repo):
    patch = make_patch(add_repo, "ops.py", "x + y", "x - y")
    result = kernelhone(add_repo, "verify", patch, "--", sys.executable, "main.py")
    assert result.returncode == 1, result.stderr
    page = shown(Ledger.find(add_repo, None))
    assert "rejected" in page.one(".verdict").one(".badge").text
    assert "x - y" in page.one(".added").text
    assert "add_kernel" in page.one(".roofline").words
    assert "kernelhone verify" in page.one(".counterexample").words

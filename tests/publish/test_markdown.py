import html
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kernelhone.publish import markdown

READER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [*"`*_[]()<>!\\|#@&~-+=. \n1aé", "```", "<b>", "&amp;", "://", "<!--", "1. "]
WORDS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join).filter(str.strip)


def tags(source):
    return set(re.findall(r"<([a-z!]\w*)", READER.render(source)))


def letters(text):
    return re.sub(r"[\s`\u200b]", "", text)


@settings(max_examples=1000)
@given(WORDS)
def test_text_makes_no_markup_and_loses_no_character(words):
    assert tags(line := markdown.text(words)) <= {"p", "code"}
    assert letters(html.unescape(re.sub("<.*?>", "", READER.render(line)))) == letters(words)


@settings(max_examples=500)
@given(WORDS)
def test_cell_stays_one_cell(words):
    page = READER.render(f"| a | b |\n|---|---|\n| {markdown.cell(words)} | end |")
    assert re.findall("<td>(.*)</td>", page)[1:] == ["end"]


@given(WORDS)
def test_code_cannot_be_left_from_inside(words):
    assert tags(f"a {markdown.code(words)}") == {"p", "code"}
    assert tags(markdown.fenced(words)) == {"pre", "code"}

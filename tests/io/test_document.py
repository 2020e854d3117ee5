"""Parsing YAML into a tree with source locations."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from renderkit.errors import InputError
from renderkit.io.document import parse_document


def data(text):
    return parse_document(text, "a.yaml").root.to_data()


def test_scalars_are_those_of_yaml_1_2():
    got = data("[1e-3, 1.0e3, no, 010, 16:9, '5', TRUE, ~, -.5, 2026-01-01]")
    assert got == [0.001, 1000.0, "no", 10, "16:9", "5", True, None, -0.5, "2026-01-01"]


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(10**20), 10**20)
        | st.floats(allow_nan=False, allow_infinity=False),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("abc 1:#", max_size=4), inner),
    )
)
def test_json_reads_as_itself(value):
    assert data(json.dumps(value)) == value


@given(st.text("ab1 :-[]{},&*!#<\n\t'\"?|%", max_size=30))
def test_any_text_is_data_or_an_error_with_a_location(text):
    try:
        json.dumps(data(text))
    except InputError as error:
        assert str(error).startswith("a.yaml:")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_files_read_the_same(encoding):
    assert data("# é\r\n---\r\na:\r\n\r\n  - é\r\n".encode(encoding)) == {"a": ["é"]}


def test_anchors_and_merges():
    document = parse_document("a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}\nc: {q: 4, <<: [*x, {p: 9}]}", "a.yaml")
    assert document.root.to_data() == {"a": {"p": 1, "q": 2}, "b": {"p": 1, "q": 3}, "c": {"p": 1, "q": 4}}
    assert not document.problems


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: !!python/object/apply:os.getcwd []", "a.yaml:1:4: a scene is plain data"),
        ("a: &x [*x]", "names no finished anchor"),
        ("[" * 500 + "]" * 500, "nested more than 32"),
        ("- &a0 [1]\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(99)), "nested more than 32"),
        (
            "- &a0 [1]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "over 2,000,000 values",
        ),
        ("a:\n\tb: 1", "a.yaml:2:1: .*spaces, not tabs"),
        ("a: 1\n\tb: 1", "a.yaml:2:1: .*spaces, not tabs"),
        ("v: 1\na:\u00a0b\n\nc: 1", "a.yaml:2:3: there is a no-break space"),
        ("a:\u00a0b\nc: 1", "a.yaml:1:3: there is a no-break space"),
        ("a:\n\u00a0\u00a0b: 1", "a.yaml:2:1: there is a no-break space"),
        ("a: {b:\u00a01}", "a.yaml:1:5: there is a no-break space"),
        ("```yaml\na: 1\n```\n", "a.yaml:1:1: ``` is Markdown's code fence"),
        (b"\xef\xbb\xbf```\r\na: 1", "a.yaml:1:1: ``` is Markdown's code fence"),
        ("a: 1\n```\n", "a.yaml:2:1: ``` is Markdown's code fence"),
        ("a: [1, # \u00a0\nb: }", "a.yaml:2:4: did not find expected node content.*, in 'b: }'"),
        ("a: 1\n---\nb: 2", "a.yaml:3:1: a second document"),
        (b"a: \xe9t\xe9", "not UTF-8"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_what_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        data(text)

import json
import re
import sys

import jsonschema
import pytest

from dispatcher.errors import InvalidInputError
from dispatcher.results import schema as schemas
from dispatcher.results.schema import compile_pattern, mismatch, schema_text

ENDLESS, STALLS = "^(?!b)(a|aa)+$", "a" * 80 + "."


def problem(schema, value):
    return mismatch(schema_text(schema), json.dumps(value))


@pytest.mark.parametrize(
    ("pattern", "matches", "does_not"),
    [
        (r"^\p{L}+$", "Zoë", "Zoë1"),
        (r"^[\p{Script=Greek}\d]+$", "αβ1", "ab1"),
        (r"^(?!\s)(\w+\s?)+$", "A plain sentence", "A sentence that has many words and ends in a full stop."),
        (r"^\d+$", "42", "٤٢"),
        (r"^\w+$", "a_1", "é"),
        (r"^[\W\d]+$", "é1", "a"),
        (r"^[.-\w]+$", ".-a5", "/"),
        (r"^[\w-.]+$", ".-a5", "/"),
        (r"\bcat\b", "écaté", "scat"),
        (r"^abc$", "abc", "abc\n"),
        (r"^a.c$", "a😀c", "a\rc"),
        (r"^[^]$", "\n", ""),
        (r"^a[]?$", "a", "a]"),
        (r"^[[$]+\$$", "[$$", "a$"),
        (r"^\u{1F600}\uD83D\uDE00\u00e9\cJ$", "😀😀é\n", "😀"),
        (r"^(?<quote>['`]).*\k<quote>$", "'a'", "'a`"),
        (r"(?<=^a+)b", "aab", "cab"),
        (r"^a{e}b{2,3}$", "a{e}bb", "cbb"),
        (r"^[a-z]{1,1000000}$", "abc", ""),
    ],
)
def test_a_pattern_means_what_it_does_in_javascript(pattern, matches, does_not):
    assert problem({"pattern": pattern}, matches) is None
    assert "does not match" in problem({"pattern": pattern}, does_not)


@pytest.mark.parametrize("letter", "dws")
def test_each_character_is_in_a_class_or_in_its_opposite(letter):
    everything = "".join(map(chr, [*range(0x10100), sys.maxunicode]))
    inside, outside = (set(compile_pattern(f"\\{name}").findall(everything)) for name in (letter, letter.upper()))
    assert (len(inside), outside) == ({"d": 10, "w": 63, "s": 25}[letter], set(everything) - inside)


@pytest.mark.parametrize("closed_by", ["additionalProperties", "unevaluatedProperties"])
def test_the_names_of_properties_are_matched_in_the_same_dialect(closed_by):
    schema = {"patternProperties": {r"^\p{Lu}": {"type": "integer"}}, closed_by: False}
    assert problem(schema, {"Ölçü": 1}) is None
    assert "not of type 'integer'" in problem(schema, {"Ölçü": "1"})
    assert "'ölçü'" in problem(schema, {"ölçü": 1})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": ENDLESS}, STALLS),
        ({"not": {"pattern": ENDLESS}}, STALLS),
        ({"pattern": "(?=a*[bc])a"}, "a" * 300_000),
        ({"items": {"pattern": ENDLESS}}, ["a" * 20 + "."] * 5000),
        ({"propertyNames": {"pattern": ENDLESS}}, {STALLS: 1}),
        ({"patternProperties": {ENDLESS: {}}}, {STALLS: 1}),
        ({"additionalProperties": False, "patternProperties": {ENDLESS: {}}}, {STALLS: 1}),
        ({"unevaluatedProperties": False, "allOf": [{"patternProperties": {ENDLESS: {}}}]}, {STALLS: 1}),
        ({"items": {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": ENDLESS}}, [STALLS]),
    ],
    ids=range(9),
)
def test_no_pattern_runs_past_its_time(monkeypatch, schema, value):
    monkeypatch.setattr(schemas, "PATTERN_SECONDS", 0.03)
    assert problem(schema, value).endswith("takes too long")


@pytest.mark.parametrize(
    "pattern", ["(", "[a", r"\p{Nonsense}", r"\u{110000}", "(a{9999}){9999}", "(" * 30 + "a" + ")+" * 30]
)
def test_a_bad_pattern_is_refused_before_any_task(pattern):
    with pytest.raises(InvalidInputError, match=r"the schema is not valid: .* is not a 'regex': \w"):
        schema_text({"pattern": pattern})


def test_a_handlers_own_use_of_jsonschema_is_left_as_it_was():
    assert problem({"pattern": r"^\w$"}, "é")
    jsonschema.validate("é", {"pattern": r"^\w$"})
    with pytest.raises(re.error):
        jsonschema.Draft7Validator({"pattern": "("}).validate("a")


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2026-02-28T09:30:00Z", "2026-02-28 09:30"),
        ("date", "2024-02-29", "2026-02-29"),
        ("time", "09:30:00+01:00", "9.30 am"),
        ("duration", "P1DT2H", "a day"),
        ("email", "a@example.com", "none given"),
        ("hostname", "example.com", "not a host"),
        ("ipv4", "192.0.2.1", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "2001:db8:::1"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123"),
        ("uri", "https://example.com/a?b", "example.com"),
        ("uri-reference", "../a", "a b"),
        ("regex", r"\p{L}", "("),
    ],
)
def test_a_format_is_checked(name, good, bad):
    assert problem({"format": name}, good) is None
    assert f"is not a {name!r}" in problem({"format": name}, bad)


def test_an_unknown_format_is_only_a_note():
    assert problem({"format": "path"}, "anything") is None


@pytest.mark.parametrize(
    ("schema", "result", "why"),
    [
        ({"items": {"$ref": "#"}}, "[" * 600 + "]" * 600, "too deep"),
        ({"$ref": "#"}, "1", "too deep"),
        ({"multipleOf": 0.1}, "1e999", "too large"),
        ({"multipleOf": 0.1}, "1" + "0" * 400, "too large"),
    ],
    ids=["nested result", "endless $ref", "infinite float", "long integer"],
)
def test_a_result_that_cannot_be_checked_does_not_fit(schema, result, why):
    assert why in mismatch(schema_text(schema), result)

import re
from pathlib import Path

import pytest

from dispatcher.batches.stages import Item, parse_stages, render_prompt
from dispatcher.errors import InvalidInputError
from dispatcher.types import Input

ITEM = {"title": "Crash", "First name": "Zoë", "a.b": "dotted", "tags": ["x", "y"]}


def prompt_for(template, item=ITEM, outputs=()):
    stages = [{"name": name} for name in ["draft", "check"][: len(outputs)]] + [{"name": "last", "prompt": template}]
    return render_prompt(parse_stages(stages), item, outputs)


def test_a_plain_prompt_is_followed_by_the_item_and_the_earlier_outputs():
    assert prompt_for("Judge it.", "a.py", ["one", {"ok": True}]) == (
        'Judge it.\n\n<item>\na.py\n</item>\n\n<output stage="draft">\none\n</output>\n\n'
        '<output stage="check">\n{"ok": true}\n</output>'
    )


@pytest.mark.parametrize(
    ("template", "item", "outputs", "expected"),
    [
        ("", {"n": "é"}, [], '{"n": "é"}'),
        ("{item.title} by {item.First name}, {item.tags.1}, {item.a.b}", ITEM, [], "Crash by Zoë, y, dotted"),
        ("{item}: {draft} / {previous.ok} / {check}", 7, ["one", {"ok": None}], '7: one / null / {"ok": null}'),
        ("{previous}", "a", ["one"], "one"),
        ("{previous.n}", "a", ['{"n": 2}'], "2"),
        ("Shorten {previous}", "a", ["one"], "Shorten one\n\n<item>\na\n</item>"),
        ("Look at {item}", "a", ["one"], 'Look at a\n\n<output stage="draft">\none\n</output>'),
        ("Read the inputs.", {}, [], "Read the inputs."),
        ('{"file": {item}} {} {other} {last} {{x}} {', "a", [], '{"file": a} {} {other} {last} {{x}} {'),
        ("{item} {previous}", r"{previous} \1", ["{item}"], r"{previous} \1 {item}"),
    ],
)
def test_placeholders_are_filled_once_and_other_braces_are_left(template, item, outputs, expected):
    assert prompt_for(template, item, outputs) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{item.Title}", "no field 'Title'; did you mean 'title'?"),
        ("{item.tags.2}", "has no field '2'"),
        ("{item.title.__class__}", "has no field '__class__'"),
        ("{item}" * 20_000, "over 1,048,576 bytes"),
    ],
    ids=["misspelt", "past the end", "attribute", "too long"],
)
def test_a_prompt_that_cannot_be_made_says_why(template, message):
    with pytest.raises(InvalidInputError, match=re.escape(message)):
        prompt_for(template)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"name": "a"}, "must be a list"),
        ([], "1 to 8 stages, not 0"),
        ([{"name": f"s{n}"} for n in range(9)], "1 to 8 stages, not 9"),
        (["review"], "stage 1: expected an object"),
        ([{"prompt": "x"}], "stage 1: it needs a name"),
        ([{"name": "a.b"}], "stage 1: it needs a name"),
        ([{"name": "item"}], "reserved for the placeholder"),
        ([{"name": "a"}, {"name": "a"}], "stage 2: the name 'a' is taken"),
        ([{"name": "a", "promt": "x"}], "did you mean 'prompt'?"),
        ([{"name": "a", "prompt": {"item": None}}], "prompt must be text"),
        ([{"name": "a", "schema": "object"}], "JSON Schema object"),
        ([{"name": "a", "prompt": "{previous}"}], "{previous} has no value yet"),
        ([{"name": "a", "prompt": "{b.x}"}, {"name": "b"}], "stage 1: {b} has no value yet"),
    ],
)
def test_bad_stages_are_refused_with_the_cause(stages, message):
    with pytest.raises(InvalidInputError, match=re.escape(message)):
        parse_stages(stages)


def test_no_key_of_an_item_is_special_and_only_a_path_or_an_input_is_attached():
    data = {"n": 1, "inputs": ["a.py"], "cwd": "src"}
    assert Item.of(data) == Item(data)
    file, staged = Path("src/a.py"), Input("b.txt", "0" * 64)
    assert Item.of({"in": [file, {"x": staged}]}) == Item({"in": ["src/a.py", {"x": "b.txt"}]}, [file, staged])


def test_a_field_without_its_item_is_taken_for_a_slip_and_not_sent_to_a_model():
    stages = parse_stages([{"name": "s", "prompt": "Classify: {Text}"}])
    with pytest.raises(InvalidInputError, match=r"did you mean \{item\.Text\}"):
        render_prompt(stages, {"Text": "hello"}, [])
    assert render_prompt(stages, {"other": 1}, []).startswith("Classify: {Text}\n")

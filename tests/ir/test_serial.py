import json

import pytest

from megac import InputError
from megac.ir import serial
from tests import tiny


@pytest.fixture
def text():
    return serial.dumps(tiny.lowered("neox", sms=4).schedule)


@pytest.mark.parametrize("name", tiny.CASES)
def test_round_trip(name):
    schedule = tiny.lowered(name, sms=4).schedule
    assert serial.loads(serial.dumps(schedule)) == schedule


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f'"version":{serial.VERSION}', '"version":99', "format version 99"),
        ('"format":"megac-schedule"', '"format":"other"', "not a megac schedule"),
        ('"sms":4', '"sms":"4"', r"schedule\.sms is '4', not a valid int"),
        ('"sms":4', '"sms":true', "not a valid int"),
        ('"sms":4', '"sms":4,"speed":11', "unknown field 'speed'"),
        ('"sms":4,', "", "lacks the field 'sms'"),
        ('"kind":"attention"', '"kind":"conv"', "unknown kind 'conv'"),
        ('"precision":"exact"', '"precision":"best"', "not one of fast, exact"),
    ],
)
def test_a_damaged_file_names_its_fault(text, old, new, message):
    assert old in text
    with pytest.raises(InputError, match=message):
        serial.loads(text.replace(old, new))


def test_a_truncated_file(text):
    with pytest.raises(InputError, match="not valid JSON"):
        serial.loads(text[: len(text) // 2])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(text, tmp_path, encoding):
    (tmp_path / "schedule.json").write_text(json.dumps(json.loads(text), indent=2), encoding, newline="\r\n")
    assert serial.load(tmp_path) == serial.loads(text)


def test_a_missing_or_huge_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        serial.load(tmp_path)
    (tmp_path / "schedule.json").write_bytes(b" " * (serial.MAX_FILE_BYTES + 1))
    with pytest.raises(InputError, match="larger than the 16 MiB"):
        serial.load(tmp_path)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("shape", [2] * 500_000, r"weights\[0\].shape has 500000 entries, and a list may have 65536"),
        ("shape", [10**400], "an int must be below"),
        ("shape", [-(2**40)], "an int must be below"),
        ("shape", [float("nan")], "not a valid int"),
        ("name", "x" * 5000, "at most 4096 characters"),
        ("name", "\ud800", "not Unicode text"),
    ],
    ids=range(6),
)
def test_what_is_too_long_or_too_large(text, field, value, message):
    data = json.loads(text)
    data["weights"][0][field] = value
    with pytest.raises(InputError, match=message):
        serial.loads(json.dumps(data))


@pytest.mark.parametrize("number", ["1e39", "-1e300", str(10**400)], ids=range(3))
def test_a_float_past_fp32(text, number):
    with pytest.raises(InputError, match="outside fp32's range"):
        serial.loads(text.replace('"softcap":0.0', f'"softcap":{number}'))

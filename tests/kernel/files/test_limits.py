import subprocess
import sys
import tracemalloc

import pytest

import kernel
from kernel import import_files
from kernel.files import merge, transcripts
from tests.kernel.files.samples import as_json, as_lines, said, save, talk, texts

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
import kernel
with kernel.open(":memory:") as log:
    for path in sys.argv[1:]:
        try:
            kernel.import_files(log, path)
        except kernel.InvalidInput as error:
            print(error)
"""
OPENING = '{"role": "tool", "content": '
PAST_A_LIMIT = {
    "larger than": as_json(said("user", "가" * 3000)),
    "over the limit": as_json(said("user", "x" * 600_000)),
    "nested over 200": OPENING + "[" * 300 + "]" * 300 + "}",
    "nested too deep": OPENING + "[" * 100_000 + "]" * 100_000 + "}",
    "too long": OPENING + "9" * 5000 + "}",
}


@pytest.mark.parametrize("cause", PAST_A_LIMIT)
def test_an_entry_past_a_limit_costs_only_itself(file, cause):
    save(file, as_lines(talk(1)) + PAST_A_LIMIT[cause] + "\n" + as_lines(talk(1)))
    with kernel.open(":memory:", max_event_bytes=8192 if "nested" not in cause else 1 << 20) as log:
        (loss,) = import_files(log, file).skipped
        assert (loss.line, cause in loss.reason, len(texts(log))) == (3, True, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_input_past_the_limits_is_refused_under_a_1_gb_cap(tmp_path):
    inputs = {
        "over the limit": '{"role": "user", "content": "😀' + "x" * 40_000_000,
        "values": OPENING + "[" + "[]," * 3_000_000 + "[]]}",
        "too deep": "[" * 5_000_000,
        "nested too deep": '{"messages":' * 500_000,
        "unreadable": "{}\n" * 5_000_000,
    }
    paths = [save(tmp_path / f"{n}.json", text) for n, text in enumerate(inputs.values())]
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    assert done.stderr == ""
    for cause, line in zip(inputs, done.stdout.splitlines(), strict=True):
        assert cause in line


@pytest.mark.parametrize("write", [as_lines, lambda all: as_json({"messages": all})])
def test_a_large_file_is_never_held_whole(path, file, write, monkeypatch):
    monkeypatch.setattr(transcripts, "_MOST_IN_MEMORY", 1 << 17)
    monkeypatch.setattr(merge, "_PART_SIZE", 1 << 17)
    with kernel.open(path, durability="normal") as log:
        import_files(log, save(file, talk(1)), session="to load the code")
        save(file, write([said("user", f"{number} " + "x" * 40_000) for number in range(400)]))
        tracemalloc.start()
        try:
            assert import_files(log, file).events > 400
            assert tracemalloc.get_traced_memory()[1] < file.stat().st_size / 2
        finally:
            tracemalloc.stop()

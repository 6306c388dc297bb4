import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "circuit_amplitude.py"


def test_an_amplitude_is_found_in_a_tenth_of_the_memory(capsys):
    """The example itself compares it with the state vector's."""
    main = runpy.run_path(str(EXAMPLE))["main"]
    whole, sliced = main(rows=4, columns=4, depth=12, memory_limit="128KiB")
    assert sliced.peak_bytes <= 2**17 < whole.peak_bytes / 10
    assert f"{sliced.slice_count:,}/{sliced.slice_count:,}" in capsys.readouterr().err

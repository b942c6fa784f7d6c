import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "digits.py"


def test_four_bits_keep_the_accuracy_in_a_quarter_of_the_size():
    printed = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, check=True).stdout
    (before, full), (after, small) = re.findall(
        r"accuracy ([\d.]+)% .* size (\d+) bytes", printed.replace(",", "")
    )
    assert min(float(before), float(after)) > 95
    assert int(small) < int(full) / 4

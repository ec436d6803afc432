import sys
from pathlib import Path

# The examples are scripts, which import each other as Python finds them beside the one being run.
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import argparse
import sys

from trtyolo.errors import TrtyoloError
from trtyolo.install import EXTRAS, install, suitable_extras

parser = argparse.ArgumentParser("python -m trtyolo.install", description="Install the GPU extras, or the tracker.")
parser.add_argument("extra", nargs="*", help=f"{', '.join(EXTRAS)}. By default those that suit this machine.")
try:
    for extra in parser.parse_args().extra or suitable_extras():
        print(f"Installing the {extra} extra.", flush=True)
        install(extra)
except TrtyoloError as error:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(2)

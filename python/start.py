"""What `python -c` runs. Rille sends the worker's modules as the first line on descriptor 3, so none is installed."""

import sys

# Or a user's random.py in the working folder would stand in for the standard library's.
sys.path[:] = [folder for folder in sys.path if folder]

import importlib.util  # noqa: E402
import json  # noqa: E402


class Importer:
    def __init__(self, sources: dict) -> None:
        self.sources = sources

    def find_spec(self, name: str, *_: object) -> object:
        if name in self.sources:
            return importlib.util.spec_from_loader(name, self, is_package="." not in name)
        return None

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        exec(compile(self.sources[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit("Rille needs Python 3.9 or newer, but this is " + sys.version.split()[0])
requests = open(3, "rb", closefd=False)  # noqa: SIM115
sys.meta_path.insert(0, Importer({"rille_worker": "", **json.loads(requests.readline())}))
importlib.import_module("rille_worker.server").serve(requests)

"""SGLang imports its GPU kernels everywhere, and calls none of them on a CPU without AMX.

This runs in each of its processes, and gives them modules whose functions raise.
"""

import importlib.machinery
import sys
import types


class Absent(types.ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *_, **__):
        raise NotImplementedError(f"{self.__name__} needs a GPU")


class Finder:
    def find_spec(self, name, *_):
        ours = name.partition(".")[0] == "sgl_kernel"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Finder())

"""Installed as `sgl_kernel`, which SGLang imports even on a CPU. Anything in it can be imported, and nothing called."""

import sys
from importlib.machinery import ModuleSpec

__path__ = []


def __getattr__(name):
    if name.startswith("__") or name == "scalar_type":
        raise AttributeError(name)

    def missing(*arguments, **keywords):
        raise RuntimeError(f"the kernel {name} is not installed")

    return missing


class Submodules:
    def find_spec(self, name, path, target=None):
        # Without scalar_type, SGLang takes a fallback of its own.
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(Submodules())

"""Python runs this in each interpreter that a test starts, ranks and launchers' workers too.

Such a process spends nearly all of its time importing libraries and taking them apart again.
"""

import atexit
import gc
import sys

EXTRAS = ("matplotlib", "scipy", "torchvision", "transformers")


def _metrics_without_extras(ask):
    """Answer torchmetrics' question whether an extra is installed with no. Others get the truth."""

    def answer(subject):
        asker = sys._getframe(1).f_globals.get("__name__", "")
        name = getattr(subject, "requirement", subject) or ""
        return not (asker.startswith("torchmetrics") and name.startswith(EXTRAS)) and ask(subject)

    return answer


class _BeforeTorchmetrics:
    """Lightning imports torchmetrics, which imports every extra that it finds."""

    def find_spec(self, name, path=None, target=None):
        if name == "torchmetrics":
            from lightning_utilities.core import imports

            requirement = imports.RequirementCache
            imports.package_available = _metrics_without_extras(imports.package_available)
            requirement.__bool__ = _metrics_without_extras(requirement.__bool__)


sys.meta_path.insert(0, _BeforeTorchmetrics())
# With the default of 700, the collector spends its time on the libraries' million lasting objects.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

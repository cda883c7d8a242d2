"""Makes `display`, `input`, tqdm and matplotlib work in a rank as they do in a notebook."""

import builtins
import sys
from types import ModuleType
from typing import Any

import wrapt

from nb_ddp.base.channel import Channel
from nb_ddp.compat import patches
from nb_ddp.rank.notebook import bars, display, link, prompts


def install(channel: Channel) -> link.Link:
    patches.INPUT.wrap(lambda _, *args: prompts.ask(*args))
    patches.GETPASS.replace(lambda _: prompts.getpass)
    vars(builtins)["display"] = display.display
    patches.DEBUGGER.wrap(prompts.set_up_debugger)
    wrapt.register_post_import_hook(_redirect_displays, patches.DISPLAY.module)
    wrapt.register_post_import_hook(_draw_bars_as_text, patches.BARS.module)
    wrapt.register_post_import_hook(bars.keep_apart, "tqdm.std")
    vars(sys)["__getattr__"] = _prompt
    return link.connect(channel)


def _prompt(name: str) -> str:
    """A function such as torchinfo's `summary` takes `sys.ps1` for the sign of a notebook.

    An import must not see it: Lightning would refuse DDP.
    """
    caller = sys._getframe(1)
    is_import = (
        caller.f_code.co_name == "<module>" and caller.f_globals.get("__name__") != "__main__"
    )
    if name != "ps1" or is_import:
        raise AttributeError(f"module 'sys' has no attribute {name!r}")
    return "In : "


def _redirect_displays(module: ModuleType) -> None:
    patches.DISPLAY.wrap(
        lambda own, *args, **kwargs: getattr(display, own.__name__)(*args, **kwargs)
    )
    vars(builtins)["display"] = module.display


def _draw_bars_as_text(module: ModuleType) -> None:
    base: Any = sys.modules["tqdm.std"].tqdm

    def initialize(self: Any, *args: Any, display: bool = True, **kwargs: Any) -> None:
        if isinstance(kwargs.get("ncols"), str):  # a width in CSS
            del kwargs["ncols"]
        base.__init__(self, *args, **kwargs)

    bar = type("tqdm_notebook", (base,), {"__init__": initialize, "__module__": module.__name__})
    patches.BARS.replace(lambda _: bar)


def show_figures(shown: object) -> None:
    """As in a notebook, the figures that a cell leaves open are shown at its end, but only once."""
    if "nb_ddp.rank.notebook.figures" in sys.modules:
        pyplot = sys.modules["matplotlib.pyplot"]
        if pyplot.get_backend() == "module://nb_ddp.rank.notebook.figures":
            if isinstance(shown, pyplot.Figure):
                pyplot.close(shown)
            pyplot.show()


def stop_debugging() -> None:
    """Stepping past a cell's last line must not carry on into the next cell."""
    bdb = sys.modules.get("bdb")
    if bdb and isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
        sys.settrace(None)

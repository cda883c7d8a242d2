"""A rank's matplotlib backend: `plt.show()` sends the figures to the notebook."""

from matplotlib import pyplot
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from nb_ddp.rank.notebook import display


class FigureManager(FigureManagerBase):
    def show(self) -> None:
        display.display(self.canvas.figure)
        pyplot.close(self.canvas.figure)

    @classmethod
    def pyplot_show(cls, *, block: bool | None = None) -> None:
        for number in pyplot.get_fignums():
            pyplot.figure(number).show()


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager

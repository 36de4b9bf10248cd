"""Plots of the models' analyses, in ``plots``. They require matplotlib."""

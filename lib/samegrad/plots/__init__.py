"""Figures from plain results. Each function returns a matplotlib Figure, and none touches pyplot's state."""

from samegrad.plots.charts import plot_bars, plot_curves, plot_errors, plot_factors, plot_flow, plot_grouped

__all__ = ["plot_bars", "plot_curves", "plot_errors", "plot_factors", "plot_flow", "plot_grouped"]

"""The device's side of a step: packing, the runner, graphs, attention and sampling."""

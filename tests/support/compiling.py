"""A stand-in for inductor, which takes seconds for each graph."""

from autopart.compat import compiler_internals


def record_graphs(monkeypatch, backend=lambda module, examples: module.forward):
    """Return a list that gets the code of each graph that is compiled from now on."""
    graphs = []

    def recording(module, examples, options):
        graphs.append(module.code)
        return backend(module, examples)

    monkeypatch.setattr(compiler_internals, "with_inductor", recording)
    return graphs


def having(graphs, text):
    return sum(text in graph for graph in graphs)

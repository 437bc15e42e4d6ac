"""MKL must have chosen its kernels before ranks or workers call it from several threads."""

from support.ranks import run_ranks


def test_the_import_makes_the_first_call_of_vector_math():
    def work(_):
        import importlib

        import torch

        import gradpool.torch

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
            importlib.reload(gradpool.torch)
        return [event.name for event in seen.events()]

    assert "aten::sqrt" in run_ranks(1, work)[0]

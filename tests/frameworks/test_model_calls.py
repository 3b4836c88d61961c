"""Loops with no loader and no backward pass, and what counting their model calls must not disturb."""

import pytest


def test_inference_is_counted_with_the_compiler_imported_and_compiles_as_it_would_alone(bench):
    bench.write(
        "infer.py",
        """
        import torch
        encoder, decoder = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.nn.Linear(2, 2)
        torch.optim.SGD(encoder.parameters())  # imports torch._dynamo
        for _ in range(7):
            torch.nn.MSELoss()(decoder(encoder(torch.ones(2))), torch.ones(2))

        def backend(graph, _inputs):
            print(graph.code)
            return graph.forward

        whole = torch.compile(torch.nn.Sequential(encoder, decoder), fullgraph=True, backend=backend)
        for _ in range(5):
            whole(torch.ones(2))
        print(dict(torch._dynamo.utils.counters["frames"]))
        print(torch._dynamo.utils.unpatched_nn_module_call is torch.nn.Module.__call__)
        """,
    )
    outcome = bench.watch("infer.py")

    assert (outcome.report["job"]["steps"], outcome.report["remarks"]) == (12, [])
    assert outcome.stdout == bench.run("python", "infer.py").stdout


@pytest.mark.thorough
@pytest.mark.parametrize(
    "tracing",
    [
        "torch.export.export(model, (points,), strict=True).graph",
        "torch.export.export(model, (points,), strict=False).graph",
        "torch.fx.symbolic_trace(model).code",
        "torch.jit.trace(model, points).code",
        "torch.jit.script(model).code",
    ],
)
def test_a_model_is_traced_as_it_would_be_alone(bench, tracing):
    bench.write(
        "job.py",
        f"""
        import torch, torch._dynamo
        model, points = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), torch.ones(2)
        model(points)
        print({tracing})
        print(torch.compile(model, fullgraph=True, backend="eager")(points).shape)
        """,
    )
    outcome = bench.watch("job.py")

    assert (outcome.status, outcome.report["remarks"]) == (0, [])
    assert outcome.stdout == bench.run("python", "job.py").stdout

"""The driver compiles code for the GPU, which looks like a hang."""

from __future__ import annotations

from ...evidence.gpu import Compiling, CudaStarted
from ...evidence.installation import Installation
from ...evidence.run import Evidence
from ...findings import Finding
from ...units import duration, size
from ..certainty import proven_if_excluded
from ..phrases import blame, locations
from ..registry import on_check, on_cost
from ..severity import severity_of_time
from . import fit, targets
from .fit import machine_setup, setup_of

MOST_LIBRARIES = 2  # The same fix usually serves any others.
_STOP_FORCING = "Stop forcing it:\nunset CUDA_FORCE_PTX_JIT"


@on_cost  # As a hang, it would have `--on-hang exit` end a job that was only slow.
def cuda_jit(evidence: Evidence) -> Finding | None:
    """A busy core alone proves nothing. There must be PTX to compile, and a trace of the compiler."""
    spells = [spell for spell in evidence.of(Compiling) if spell.compiler_loaded or spell.cache_grown_bytes]
    if not spells:
        return None
    longest = max(spells, key=lambda spell: spell.seconds)
    setup, started = setup_of(evidence, longest.pid), evidence.last(CudaStarted, longest.pid)
    settings = started.environment if started else {}
    needy = [
        (library, gpu, found)
        for library in setup.libraries
        for gpu in {gpu.capability: gpu for gpu in setup.gpus}.values()
        if (found := fit.fit_of(setup, library, gpu)).outcome == "jit"
        and (found.is_whole or not targets.is_vendors(library))
    ]
    is_forced = settings.get("CUDA_FORCE_PTX_JIT") == "1"
    seconds = sum(spell.seconds for spell in spells if spell.pid == longest.pid)
    severity = severity_of_time(seconds, evidence.now)
    if severity is None or not (needy or is_forced):
        return None
    needy.sort(key=lambda entry: (targets.is_vendors(entry[0]), -entry[2].files))
    story = [fit.library_story(setup, *entry) for entry in needy[:MOST_LIBRARIES]]
    fixes = [fit.cure_for(setup, library, gpu) for library, gpu, _ in needy[:1]]
    variable, keep = "CUDA_CACHE_MAXSIZE", fit.KEEP_COMPILED
    if is_forced:
        story.insert(0, "CUDA_FORCE_PTX_JIT=1 makes the driver ignore all finished code.")
        variable, keep = "CUDA_FORCE_PTX_JIT", _STOP_FORCING
    elif settings.get("CUDA_CACHE_DISABLE") == "1":
        variable = "CUDA_CACHE_DISABLE"
        keep = keep.replace("\n", "\nunset CUDA_CACHE_DISABLE\n")
    grown = max(spell.cache_grown_bytes for spell in spells)
    trace = f"its cache has grown by {size(grown)}" if grown else "its compiler is loaded"
    story.append(
        f"The job kept a core busy for at least {duration(seconds)} without moving on. The driver is"
        f" silent while it compiles, but {trace}. This is not a hang."
    )
    return Finding(
        "cuda-jit",
        severity,
        proven_if_excluded(compiler_only_preloaded=grown, cache_grown_by_others=longest.compiler_loaded),
        "The driver is compiling code for this GPU",
        locations(blame(longest.stack)),
        (variable,),
        tuple(story),
        (*fixes, keep),
        cost_seconds=round(seconds, 2),
    )


@on_check
def _on_this_machine(found: Installation) -> Finding | None:
    setup = machine_setup(found)
    if found.environment.get("CUDA_FORCE_PTX_JIT") != "1" or setup is None:
        return None
    certainty = proven_if_excluded(torch_without_cuda=setup.build.cuda)
    summary = "The driver is set to ignore all finished GPU code"
    story = "Libraries that have PTX are compiled on first use, and those that have none fail."
    return Finding(
        "cuda-jit", "problem", certainty, summary, (), ("CUDA_FORCE_PTX_JIT",), (story,), (_STOP_FORCING,)
    )

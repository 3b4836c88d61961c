"""Errors of autograd, mixed precision and resuming."""

from __future__ import annotations

from ....probe.signatures import Signature
from .row import KnownError

TABLE = (
    KnownError(
        Signature(r"Trying to backward through the graph a second time", "a second time"),
        "A tensor carries its graph over from an earlier backward pass",
        "A hidden state, a running loss or a cached feature is the usual one. retain_graph=True would only"
        " turn this into a leak.",
        ("Cut it off where it is kept for the next step:\nstate = state.detach()",),
        has_other_causes=True,
    ),
    KnownError(
        Signature(r"Unsupported global: GLOBAL (?P<name>[\w.]{1,200})", "Unsupported global"),
        "The checkpoint holds more than weights",
        "Since torch 2.6, torch.load refuses other objects, and this file has a {name}. It is not damaged.",
        ("Only if you trust the file, which can then run code:\ntorch.load(path, weights_only=False)",),
    ),
    KnownError(
        Signature(r"Attempting to unscale FP16 gradients", "unscale FP16"),
        "Mixed precision was used on weights that are already float16",
        "The gradient scaler needs the weights that are trained to be float32.",
        ("Load them in float32 and leave the halving to autocast, or train in bfloat16 with no scaler.",),
    ),
    KnownError(
        Signature(
            r"needed for gradient computation has been modified by an inplace", "modified by an inplace"
        ),
        "A tensor was changed in place before the backward pass that needs it",
        "That is an operation such as +=, x[i] = or inplace=True, or an optimizer's step() between a forward"
        " pass and its backward(), as in a GAN. The line shown only noticed it.",
        (
            "Make a new tensor (x = x + y), and call every backward() of a forward pass before step(). To"
            " find the operation whose input changed, run once"
            " with:\ntorch.autograd.set_detect_anomaly(True)",
        ),
        has_other_causes=True,
    ),
    KnownError(
        Signature(r"of tensors does not require grad and does not have a grad_fn", "does not have a grad_fn"),
        "The loss is not connected to any weight that is trained",
        "Gradients were off or all weights frozen, or detach(), argmax or torch.tensor(...) cut the graph."
        " Reentrant activation checkpointing cuts it too where the embeddings are frozen, as under LoRA.",
        (
            "Compute the loss with gradients on, and with torch's operations all the way. With checkpointing:"
            "\nuse_reentrant=False  # or: model.enable_input_require_grads()",
        ),
        has_other_causes=True,
    ),
    KnownError(
        Signature(
            r"Inference tensors cannot be saved for backward|Inplace update to inference tensor",
            "nference tensor",
        ),
        "Training uses a tensor that was made in inference mode",
        "It is usually a cache, such as a table of positions, that an evaluation pass filled first.",
        (
            "Evaluate under torch.no_grad(), or clone what is kept. In"
            " Lightning:\nTrainer(inference_mode=False)",
        ),
    ),
    KnownError(
        Signature(
            r"\(graph leaves\) support the deepcopy protocol|Cowardly refusing to serialize non-leaf tensor",
            *("deepcopy protocol", "Cowardly refusing"),
        ),
        "A tensor with its autograd graph was copied, or sent to another process",
        "An attribute or a sample keeps the result of a forward pass. The old weight_norm does so too.",
        (
            "Detach it where it is stored. For a model, copy before its first forward pass, or build a new"
            " one:\ncopy.load_state_dict(model.state_dict())",
        ),
    ),
    KnownError(
        Signature(
            r"(?<=CheckpointError: )torch\.utils\.checkpoint: (?:Recomputed|A different)", "CheckpointError"
        ),
        "A checkpointed block did something else when it was run again",
        "backward() runs it a second time. A cache that it fills, a random choice or a changed mode made that"
        " pass differ from the first.",
        (
            "Keep state and choices outside the checkpointed block. In transformers:\nmodel.config.use_cache"
            " = False",
        ),
        has_other_causes=True,
    ),
    KnownError(
        Signature(r"No inf checks were recorded (?:for this optimizer|prior to update)", "No inf checks"),
        "The gradient scaler stepped an optimizer whose weights have no gradients",
        "Its weights are frozen or unused in this step, or were replaced after the optimizer was built.",
        (
            "Build the optimizer after the model is final, and step it only after a backward() that reaches"
            " it.",
        ),
    ),
    KnownError(
        Signature(r"cannot be converted to type (?:at|c10)::Half without overflow", "Half without overflow"),
        "A constant is too large for float16",
        "float16 ends at 65,504, and masks are often filled with -1e9.",
        (
            "Take the limit from the tensor's own type:\nscores.masked_fill(mask,"
            " torch.finfo(scores.dtype).min)",
        ),
    ),
    KnownError(
        Signature(r"RNG state must be a torch\.ByteTensor", "RNG state must"),
        "A saved random state is no longer a byte tensor on the CPU",
        "torch.load with a GPU as its map_location moves that state too.",
        ("Move it back:\ntorch.set_rng_state(state.cpu().byte())",),
    ),
)

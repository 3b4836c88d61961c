"""Errors that come of a job's samples and batches."""

from __future__ import annotations

from ....probe import signatures
from ....probe.signatures import Signature
from .row import KnownError

TABLE = (
    KnownError(
        Signature(
            r"Assertion `(?:t|cur_target) >= 0 && (?:t|cur_target) < n_classes` failed"
            r"|Target -?\d+ is out of bounds",
            *("n_classes", "out of bounds"),
        ),
        "A label is outside the model's classes",
        "The loss takes labels from 0 to one less than the size of the model's output.",
        (
            "Compare the two. Labels that count from 1, or mark gaps with -1 or 255, are"
            " usual:\nprint(labels.min(), labels.max(), output.shape)",
        ),
    ),
    KnownError(
        Signature(
            r"Assertion `srcIndex < srcSelectDimSize` failed|index out of range in self",
            "srcIndex",
            "range in self",
        ),
        "An index is outside its embedding table",
        "Usually tokens were added to the tokenizer alone, or a sequence is longer than the model's"
        " positions.",
        (
            "After adding tokens, enlarge the table:\nmodel.resize_token_embeddings(len(tokenizer))",
            "Cut sequences to the model's length:\ntokenizer(text, truncation=True)",
        ),
        raised_in=r"(?i)embed",
    ),
    KnownError(
        signatures.UNEVEN_SAMPLES,
        "Tensors of different shapes were stacked, as a batch's samples are",
        "The default collate function needs every sample to have the same shape.",
        (
            "Resize or pad each sample in the dataset, and convert all pictures to one mode. For sequences,"
            " pad in a collate_fn:\ntorch.nn.utils.rnn.pad_sequence(samples, batch_first=True)",
        ),
        has_other_causes=True,
    ),
    KnownError(
        Signature(r"Expected more than 1 value per channel when training", "value per channel"),
        "Batch normalisation got a batch of one sample",
        "That is usually an epoch's last batch, or evaluation without model.eval().",
        ("Leave the last batch out:\nDataLoader(..., drop_last=True)",),
        raised_in=r"batch_?norm",
    ),
    KnownError(
        Signature(
            r"default_collate: batch must contain .{0,80}found (?P<type>.{1,80})", "default_collate: batch"
        ),
        "A sample holds something that cannot be put into a batch",
        "The dataset returned a {type}. None is usually a sample that failed to load, or an optional field.",
        (
            "Return only tensors, arrays, numbers and strings. To leave out whole samples:\n"
            "collate_fn=lambda rows: default_collate([row for row in rows if row is not None])",
        ),
    ),
    KnownError(
        Signature(r"At least one stride in the given numpy array is negative", "stride in the given"),
        "A flipped NumPy array was made into a tensor",
        "np.flip, np.rot90 and [::-1] give a view that runs backwards, which a tensor cannot be.",
        ("Copy it after the flip:\nnp.ascontiguousarray(array)",),
    ),
    KnownError(
        Signature(r"only dense CPU tensors can be pinned", "can be pinned"),
        "The loader pins batches that are already on the GPU",
        "The dataset or the collate function makes GPU tensors, as a default device of cuda also does.",
        (
            "Keep the samples on the CPU, and move each batch in the loop. Or turn pinning off:\n"
            "DataLoader(..., pin_memory=False)",
        ),
    ),
    KnownError(
        Signature(r"Expected a '\w+' device type for generator", "type for generator"),
        "A random generator is on another device than the tensors that it makes",
        "Once the default device or tensor type is the GPU's, a loader's shuffling is made there too.",
        (
            "Leave the default device alone, and move the model and batches with .to(device). Or pass:\n"
            "generator=torch.Generator(device=torch.get_default_device())",
        ),
    ),
)

"""The readers and checks of a model's files. Of the weights, only the headers are read.

- `find` locates the model's folder and an adapter's base, and `places` lists where their other files may be.
- `config`, `tokenizer`, `weights` and `adapter` read the files. The config becomes a frozen `CheckpointConfig`.
- `tensor_check` checks against a `layout` that they make one model, and `extra_weights` that no file is ignored.

The package `opening` runs these in order, and returns a `Checkpoint`. `planning` then decides how to load the model,
and `hf` loads it, unless `fused` does that itself.

Where the files are as usual, `plain_config` and `plain_tokenizer` stand in for transformers' classes, so that `fused`
starts without importing transformers or torch. Otherwise `library` imports transformers. The checks are the same.

What differs between versions of transformers is in `versions` and `tokenizer_versions`.
"""

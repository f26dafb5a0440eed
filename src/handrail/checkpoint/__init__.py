"""From a path to a checked description of a model, with only the headers of its weights read:

- `find` locates the model's folder, and an adapter's base;
- `config`, `tokenizer`, `weights` and `adapter` read their files;
- `tensor_check` checks against a `layout` that they make one model, and `extra_weights` that no file is ignored.

`open_checkpoint` does all three. The package `planning` then decides how to load the model, and `hf` loads it, unless
`fused` does that itself.

Where the files are as usual, `plain_config` and `plain_tokenizer` stand in for transformers' classes, so that `fused`
starts without importing transformers or torch. The checks are the same either way.

What differs between versions of transformers is in `versions`.
"""

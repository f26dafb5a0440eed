"""Loading is a straight line:

- find (`find`, over `repo` and `hub`): the model's folder, and an adapter's base;
- read (`config`, `tokenizer`, `weights`, `adapter`): their files, with only the headers of the weights;
- check (`tensor_check`, against a `layout`): that they make one model, and (`extra_weights`) that no file of weights
  is ignored. `open_checkpoint` does these three;
- plan (`plan`, from `memory` and `hardware`): the ways to load it here, best first;
- load (`transformers_model` and `peft_model`, under the guard of `accounting`), unless `fused` does it itself.

Where the files are as usual, `plain_config` and `plain_tokenizer` stand in for transformers' classes, so that `fused`
starts without importing transformers or torch. The checks are the same either way.

What differs between versions of transformers is in `versions`.
"""

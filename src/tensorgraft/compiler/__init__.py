"""The public functions, and the decisions they make: shapes, precision, and whether accuracy holds.

`compile`, `calibrate`, `compare` and `export` are those functions. A build takes three steps:

1. `prepared_model` reads the model, and with `check_data` and `shapes` what the `request` says of its data.
2. `choice` times the precisions, and `checking/` judges and repairs them. Both build in a `build_cache`.
3. `build` makes the engine, with `building/`.

A model that stays in PyTorch or TensorFlow takes the same steps through `frameworks`, `hosted` and `grafted`.
"""

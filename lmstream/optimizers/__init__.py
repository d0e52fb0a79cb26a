"""The values of `train.optimizer`, one file each. `config/registry.py` lists them."""

"""The values of `train.optimizer`, one file each. `base/config/registry.py` lists them."""

"""Accepts the command line of ru_transformers' run_lm_finetuning.py, called "the script" here."""

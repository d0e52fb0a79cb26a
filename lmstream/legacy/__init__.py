"""The command line of ru_transformers' run_lm_finetuning.py, and the folders that it leaves."""

"""What to write here in place of a key from the Hugging Face Trainer, TRL, Axolotl or LLaMA-Factory."""

# Each entry has the other trainers' keys, separated by spaces, and the answer.
_ANSWERS = {
    "model_name_or_path base_model model_name pretrained_model_name_or_path": "write model.name",
    "tokenizer_name tokenizer_name_or_path tokenizer_config": "write model.tokenizer",
    "special_tokens additional_special_tokens new_special_tokens add_special_tokens": (
        "write model.add_tokens='[<one>,<two>]'"
    ),
    "output_dir run_name logging_dir": "write run=runs/NAME, which holds the checkpoints and the logs",
    "train_file train_data_file dataset datasets dataset_name dataset_dir data_path": "write data.train",
    "validation_file eval_data_file eval_dataset test_datasets": "write data.eval",
    "val_set_size val_size validation_split_percentage max_eval_samples": (
        "write eval.blocks, the number of blocks to hold out"
    ),
    "dataset_text_field text_column": "write data.text_field",
    "max_seq_length max_length max_seq_len sequence_len cutoff_len seq_len model_max_length": (
        "write data.block_size"
    ),
    "packing sample_packing": "write data.short_texts=pack; task=chat always packs",
    "train_on_inputs assistant_only_loss completion_only_loss train_on_prompt": (
        "write task=chat, which learns the assistant's turns only"
    ),
    "mlm": "write task=masked",
    "mlm_probability": "write data.mask_rate",
    "num_train_epochs num_epochs": "write train.epochs",
    "max_steps": "write train.steps",
    "per_device_train_batch_size per_gpu_train_batch_size micro_batch_size": (
        "write train.batch_size for the blocks of a whole step; lmstream picks train.micro_batch to fit"
    ),
    "gradient_accumulation_steps grad_accum_steps": (
        "set train.batch_size to the per-device batch size, times the accumulation steps, times the GPUs;"
        " lmstream then accumulates as needed"
    ),
    "global_batch_size": "write train.batch_size",
    "per_device_eval_batch_size per_gpu_eval_batch_size eval_batch_size": "write eval.micro_batch",
    "auto_find_batch_size": "leave it out: train.micro_batch=auto is the default",
    "learning_rate": "write train.lr",
    "lr_scheduler_type lr_scheduler": "write train.schedule: cosine, linear, constant or wsd",
    "warmup_ratio": "write train.warmup_steps; its default is 5% of the run, up to 500",
    "optim": "write train.optimizer: adamw, adamw8bit or adafactor",
    "adam_beta1 adam_beta2": "write train.betas='[0.9,0.999]'",
    "adam_epsilon": "write train.epsilon",
    "max_grad_norm": "write train.clip_norm",
    "early_stopping_patience": "write train.patience",
    "fp16": "write train.precision=fp16",
    "bf16": "write train.precision=bf16",
    "torch_dtype dtype": "write train.precision for the arithmetic, or train.weights=bf16 for the weights",
    "gradient_checkpointing use_gradient_checkpointing": "write train.activation_checkpointing=true",
    "activation_offloading": "write train.offload=activations",
    "rope_scaling rope_theta max_position_embeddings": "write model.context, the tokens to stretch to",
    "torch_compile": "write train.compile=true",
    "full_determinism": "write train.deterministic=true",
    "no_cuda use_cpu": "write train.device=cpu",
    "deepspeed fsdp fsdp_config": "write train.parallel=fsdp, which shards the model as ZeRO stage 3 does",
    "flash_attention flash_attn attn_implementation": "leave it out: torch picks the fastest attention",
    "load_in_4bit quantization_bit quantization_config bnb_4bit_quant_type": (
        "write lora.base=nf4, with a lora.rank such as 16"
    ),
    "load_in_8bit": "write lora.base=nf4 for 4 bits, or lora.base=bf16; there is no base in 8 bits",
    "use_peft use_lora adapter finetuning_type peft_config": "write lora.rank=16 to train LoRA adapters",
    "r lora_r lora_rank": "write lora.rank",
    "lora_alpha": "write lora.alpha",
    "lora_dropout": "write lora.dropout",
    "target_modules lora_target_modules lora_target lora_target_linear": (
        "write lora.targets, or leave it out to adapt every matrix in the layers"
    ),
    "save_steps save_strategy saves_per_epoch": "write checkpoint.every, in steps (1000) or time (15m)",
    "save_total_limit": "write checkpoint.keep",
    "eval_steps eval_strategy evaluation_strategy evals_per_epoch": (
        "write eval.every, in steps (1000) or time (1h)"
    ),
    "logging_steps logging_strategy": "write log.every",
    "report_to use_wandb use_mlflow": "write log.to='[tensorboard,wandb]'; mlflow is the third choice",
    "wandb_project wandb_entity": "add wandb to log.to, and set WANDB_PROJECT or WANDB_ENTITY in the shell",
    "resume_from_checkpoint auto_resume_from_checkpoints": "leave it out: a run always resumes",
    "overwrite_output_dir": "leave it out: to start afresh, set another `run`, or delete the old one",
    "load_best_model_at_end metric_for_best_model": "write checkpoint.export=best",
    "push_to_hub hub_model_id": "leave it out, and run `lmstream export --to hf://user/name`",
    "do_train do_eval streaming dataloader_num_workers preprocessing_num_workers group_by_length": (
        "leave it out: lmstream does that by itself"
    ),
    "trust_remote_code": "leave it out: lmstream never runs a model's own code",
}
ANSWERS = {key: answer for keys, answer in _ANSWERS.items() for key in keys.split()}

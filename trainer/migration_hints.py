"""Where the arguments of Keras, Estimator and Lightning go, for those who pass them by habit."""

from trainer.messages import suggest

_OTHERS_NAMES = {
    "max_epochs": "epochs num_epochs n_epochs num_train_epochs",
    "max_steps": "steps train_steps num_steps",
    "accumulate": "accumulate_grad_batches gradient_accumulation_steps",
    "clip_norm": "gradient_clip_val clipnorm global_clipnorm max_grad_norm",
    "schedule": "learning_rate lr lr_scheduler scheduler",
    "run_dir": "default_root_dir log_dir logdir model_dir output_dir ckpt_path resume_from_checkpoint initial_epoch",
    "log_every": "log_every_n_steps log_step_count_steps save_summary_steps logger",
    "validate_every": "val_check_interval check_val_every_n_epoch validation_freq",
    "checkpoint_every": "enable_checkpointing save_checkpoints_steps save_checkpoints_secs save_freq",
    "keep_checkpoints": "keep_checkpoint_max save_top_k",
    "steps_per_epoch": "limit_train_batches",
    "progress": "verbose enable_progress_bar",
    "validation_steps": "limit_val_batches eval_steps",
    "compile": "jit_compile run_eagerly",
    "devices": "gpus tpu_cores num_devices",
}
_ELSEWHERE = {
    "Return it from Module.data(split).": "x y train_dataloaders val_dataloaders",
    'Return the validation data from Module.data("val").': "validation_data validation_split validation_batch_size",
    "Return it from Module.loss.": "loss metrics",
    "Return Weighted(losses, weights) from Module.loss.": "class_weight sample_weight",
    "Call Trainer.check(module), or give max_steps=1 and validation_steps=1.": "fast_dev_run",
    "Validation is traced before the first step anyway, and Trainer.check(module) does more.": "num_sanity_val_steps",
    "Here that is min_rate, an argument of callbacks.ReduceOnPlateau.": "min_lr",
    "Give it to the keras.utils.PyDataset, as in Keras 3.": "workers use_multiprocessing max_queue_size",
    "The Trainer chooses how many steps run in one call, so leave it out.": "steps_per_execution iterations_per_loop",
}


def hint_for_argument(name: str, known: list[str]) -> str:
    for ours, theirs in _OTHERS_NAMES.items():
        if name in theirs.split():
            return f"Here that is {ours}, an argument of Trainer."
    for hint, theirs in _ELSEWHERE.items():
        if name in theirs.split():
            return hint
    return suggest(name, known)

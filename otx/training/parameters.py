"""The parameters of the trainer. Nothing here imports torch."""

import re
from dataclasses import dataclass

from otx.api.parameters import setting

UNIFORM, STRATIFIED, BALANCED = "Uniform", "Stratified", "Balanced"
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def parse_duration(text: str) -> float:
    """Seconds, from text such as 90, 45s, 10m or 1h30m."""
    compact = text.strip().lower().replace(" ", "").replace("min", "m")
    if re.fullmatch(r"(\d+(\.\d+)?[hms])+", compact):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"([\d.]+)([hms])", compact))
    try:
        return float(compact)
    except ValueError:
        raise ValueError(f"'{text}' is not a duration such as 90s, 10m or 1h30m") from None


@dataclass(frozen=True)
class TrainerParameters:
    num_iters: int = setting(20, "The most epochs, the one that fits the head included.", low=1, high=1000)
    batch_size: int = setting(16, "Examples in a fine-tuning step, over all ranks.", low=1, high=2048, hpo=True)
    learning_rate: float = setting(5e-4, "The peak learning rate of fine-tuning.", low=1e-7, high=1.0, hpo=True)
    backbone_rate_factor: float = setting(
        0.2, "The backbone's learning rate, as a multiple of learning_rate.", low=0, high=10
    )
    learning_rate_warmup_iters: int = setting(
        100, "Steps over which the learning rate rises; at most a tenth of the run.", low=0, high=10000
    )
    use_muon: bool = setting(False, "Update weight matrices of middling size with Muon, and only the rest with AdamW.")
    weight_decay: float = setting(0.05, "The optimizer's decoupled weight decay.", low=0, high=10)
    gradient_clip: float = setting(10.0, "The largest norm of a step's gradient; 0 for no limit.", low=0, high=1e4)
    weight_averaging: bool = setting(
        True, "Validate and keep an exponential moving average (EMA) of the fine-tuned weights."
    )
    head_steps: int = setting(
        300, "Steps that fit the head on the frozen backbone's features; 0 to fine-tune at once.", low=0, high=100_000
    )
    head_batch_size: int = setting(16, "Examples in a step of the head warm-up, over all ranks.", low=1, high=4096)
    head_learning_rate: float = setting(2e-3, "The peak learning rate of the head warm-up.", low=1e-7, high=1.0)
    head_views: int = setting(1, "Cached views of each image.", low=1, high=100, header="Cached views")
    head_plain_view: bool = setting(True, "The first view is not augmented. Always so if an old class has no images.")
    head_preview: float = setting(
        0.0, "The share of the head's views and steps after which a first model is saved; 0 for none.", low=0, high=0.5
    )
    head_int8: bool = setting(False, "On a CPU, compute the cached views in INT8, if there are enough to save time.")
    sampling: str = setting(
        UNIFORM,
        "Stratified gives each batch the classes' shares of the data. Balanced draws every class equally often.",
        options=(UNIFORM, STRATIFIED, BALANCED),
    )
    train_fraction: float = setting(
        1.0, "The share of the examples that a fine-tuning epoch draws, anew each time.", low=1e-4, high=1
    )
    val_fraction: float = setting(
        1.0, "The share of each validation set that is scored, the same images in every epoch.", low=1e-4, high=1
    )
    evaluate_on_train: bool = setting(False, "Score the training images too, after each epoch.")
    enable_early_stopping: bool = setting(True, "Stop when validation no longer gains.")
    early_stop_start: int = setting(3, "The first epoch that can use up patience.", low=0, high=1000)
    early_stop_patience: int = setting(3, "Epochs without a gain to sit through.", low=0, high=50)
    time_budget: float = setting(
        0.0,
        "Seconds that training may take, or text such as 10m; 0 for no limit.",
        low=0,
        high=1e8,
        parse=parse_duration,
    )
    mixed_precision: bool = setting(True, "Train in 16 bits on a GPU, or on a CPU that has bfloat16.")
    gpu_memory_fraction: float = setting(
        1.0, "The share of each GPU's memory that training may take.", low=0.01, high=1, affects="NONE"
    )
    auto_adapt_batch_size: str = setting(
        "Safe",
        "Unless None, a batch that does not fit in memory is split, and its gradients are summed.",
        options=("None", "Safe", "Full"),
    )
    num_workers: int = setting(2, "Threads that load and augment images.", low=0, high=64, affects="NONE")
    auto_num_workers: bool = setting(
        True, "On a GPU, raise num_workers to the rank's share of the cores, unless it is 0.", affects="NONE"
    )

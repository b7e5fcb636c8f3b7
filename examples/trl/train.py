"""GRPO with TRL, on the files that write_data.py has put in the working folder. docs/from-trl.md moves it to Rille."""

from datasets import load_dataset
from rewards import brief, correct
from trl import GRPOConfig, GRPOTrainer

data = load_dataset("parquet", data_files={"train": "train.parquet", "test": "test.parquet"})
trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=[correct, brief],
    train_dataset=data["train"],
    eval_dataset=data["test"],
    args=GRPOConfig(
        output_dir="runs/trl",
        reward_weights=[1.0, 0.2],
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=64,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        max_steps=40,
        use_cpu=True,
    ),
)

if __name__ == "__main__":
    trainer.train()
    trainer.save_model()
